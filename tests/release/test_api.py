"""What a program could call in a release, it still can."""

import json
from pathlib import Path

import pytest

pytest.importorskip("torch")
pytest.importorskip("transformers", minversion="5")
from tests.release import surface

RELEASES = sorted((Path(__file__).parents[1] / "data").glob("release-*"))


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def released(request):
    return json.loads((request.param / "api.json").read_text())


def positional(parameters):
    return [name for name, (kind, _) in parameters.items() if kind.startswith("POSITIONAL")]


def test_signatures(released):
    current = surface.signatures()
    for name, then in released["signatures"].items():
        now = current[name]
        assert positional(now)[: len(positional(then))] == positional(then), name
        for parameter, (kind, default) in then.items():
            assert now[parameter][0] == kind, (name, parameter)
            assert default in (None, now[parameter][1]), (name, parameter)
        required = [new for new in now.keys() - then if now[new][1] is None]
        assert all(now[new][0].startswith("VAR_") for new in required), name


def test_flags(released):
    current = surface.flags()
    for command, then in released["flags"].items():
        now = current[command]
        for flag, takes in then.items():
            assert now[flag]["nargs"] == takes["nargs"], (command, flag)
            assert now[flag]["required"] <= takes["required"], (command, flag)
            if now[flag]["choices"]:
                assert takes["choices"], (command, flag)
                assert set(now[flag]["choices"]) >= set(takes["choices"]), (command, flag)
        assert not any(now[flag]["required"] for flag in now.keys() - then), command


def test_attributes(released):
    current = surface.attributes()
    for name, then in released["attributes"].items():
        assert set(current[name]) >= set(then), name
