"""A bare name that a release knew keeps its meaning, whatever the catalog has gained since."""

import gzip
import json
from pathlib import Path

import pytest

import compat
from compat._registry.catalogue.queries import load
from compat._registry.names import TOP_LEVEL, path_for

pytest.importorskip("griffe")
from tools.catalogue.pins import is_one_object

RELEASES = sorted((Path(__file__).parents[1] / "data").glob("release-*"))


def keeps_its_meaning(name, then):
    try:
        now = path_for(name)
    except compat.Error:
        return False
    return now == then or (now is not None and is_one_object([then, now], [*map(load, TOP_LEVEL)]))


@pytest.mark.parametrize("folder", RELEASES, ids=lambda folder: folder.name)
def test_bare_names(folder):
    released = json.loads(gzip.decompress((folder / "bare-names.json.gz").read_bytes()))
    assert len(released) > 7000
    assert [name for name, path in released.items() if not keeps_its_meaning(name, path)] == []
