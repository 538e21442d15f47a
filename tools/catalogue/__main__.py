"""Add to the catalogue every release that it lacks, and rewrite the tables in the docs."""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

from compat._registry.catalogue.queries import FOLDER, Catalogue
from compat._registry.catalogue.records import read, write
from compat._registry.names import PINNED, TOP_LEVEL, read_pins
from tools.catalogue import index
from tools.catalogue.pins import new_pins
from tools.catalogue.weaving import assemble, unweave
from tools.catalogue.wheels import read_wheel


def main(arguments=None):
    parser = argparse.ArgumentParser(prog="python -m tools.catalogue", description=__doc__)
    parser.add_argument("--due", action="store_true", help="only list them; exit with 1 if any")
    parser.add_argument("--again", action="store_true", help="read the listed releases again too")
    parser.add_argument("--wheels", type=Path, metavar="DIR", help="where to keep the downloads")
    options = parser.parse_args(arguments)

    before = {name: read(FOLDER, name) for name in index.COVERED}
    due = {
        package: sorted(set(index.published(package)) - set(records.releases.versions))
        for package, records in before.items()
    }
    for package, versions in due.items():
        print(f"{package}: {', '.join(map(str, versions)) or 'up to date'}")
    if options.due:
        return int(any(due.values()))

    after = dict(before)
    with tempfile.TemporaryDirectory() as temporary:
        for package, records in before.items():
            wanted = [*due[package], *(records.releases.versions if options.again else ())]
            wheels = {v: index.wheel(package, v, options.wheels or Path(temporary)) for v in wanted}
            if wheels:
                new = {version: read_wheel(wheel, package) for version, wheel in wheels.items()}
                after[package] = assemble(package, unweave(records) | new)
    _write(before, after)
    return 0


def _write(before, after):
    """Write the files. Called last, so that a failure leaves the old catalogue in place."""
    pinned = PINNED.read_text("utf-8")
    bare = [package for package in TOP_LEVEL if package in before]
    pins = new_pins(*([Catalogue(side[package]) for package in bare] for side in (before, after)))
    lines = [f"{name} {path}\n" for name, path in pins.items() if name not in read_pins(pinned)]
    PINNED.write_text("".join((pinned, *lines)), "utf-8")
    for package, records in after.items():
        if records is not before[package]:
            for old, new in sorted(_moves(records) - _moves(before[package])):
                print(f"moved: {old} to {new}")
            write(FOLDER, records)


def _moves(records):
    return {move for part in (records, *records.models.values()) for move in part.moves}


if __name__ == "__main__":
    # In a new process, which reads the new catalogue.
    sys.exit(main() or subprocess.call([sys.executable, "-m", "tools.support_tables"]))
