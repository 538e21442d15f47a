"""Makes a package's records from a snapshot of each release."""

from compat._registry.catalogue.queries import Catalogue
from compat._registry.catalogue.records import Records, Releases
from tools.catalogue.moves import find_moves
from tools.catalogue.weaving import weave


def assemble(package: str, snapshots) -> Records:
    versions = sorted(snapshots)
    ordered = [snapshots[version] for version in versions]
    records = Records(package, Releases(map(str, versions)), weave(ordered), [])
    return records._replace(moves=find_moves(Catalogue(records), ordered))
