"""Repeated findings, and those that a baseline freezes."""

import json
from pathlib import Path

import pytest

BAD = "from transformer_engine.pytorch import autocast\n"
OTHER = "from transformer_engine.pytorch import quantized_model_init\n"
RANGE = ("--te", ">=2.8")
BASELINE = ("--baseline", "old.json", *RANGE)


def test_text_gives_each_problem_once_and_json_gives_every_place(checkout):
    checkout.write("a.py", BAD + OTHER + BAD)
    checkout.write("b.py", BAD)
    out = checkout.run(*RANGE)[1]
    assert out.count("autocast cannot be imported") == 1
    assert "    Also at a.py:3:40\n    Also at b.py:1:40\n" in out
    assert out.endswith("They come to 2 problems.\n")
    assert len(checkout.findings(*RANGE)) == 4


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])  # as shells redirect
def test_old_findings_stay_hidden_when_they_move_and_new_ones_count(checkout, encoding):
    checkout.write("src/a.py", BAD)
    Path("old.json").write_text(checkout.run("--json", *RANGE)[1], encoding)
    checkout.write("src/a.py", "\n\n" + BAD)
    status, out, _ = checkout.run(str(checkout.root / "src"), *BASELINE)
    assert (status, "The baseline hides 1." in out) == (0, True)
    checkout.write("src/a.py", BAD + OTHER + BAD)
    checkout.write("src/b.py", BAD)
    places = [(finding["file"], finding["line"]) for finding in checkout.findings(*BASELINE)]
    assert places == [("src/a.py", 2), ("src/a.py", 3), ("src/b.py", 1)]


def test_a_baseline_of_the_first_release_still_applies(checkout):
    checkout.write("a.py", BAD + OTHER)
    baseline = Path(__file__).parents[1] / "data" / "baseline-1.json"
    findings = checkout.findings("--baseline", str(baseline), *RANGE)
    assert [finding["line"] for finding in findings] == [2]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (None, "Cannot read old.json"),
        ("", "without --baseline"),
        ("[]", "is not a baseline"),
        (json.dumps({"format_version": 1, "findings": [{}]}), "is not a baseline"),
        (json.dumps({"format_version": 2}), "Upgrade te-compat"),
    ],
)
def test_an_unusable_baseline_is_refused(checkout, content, words):
    checkout.write("a.py", "")
    if content is not None:
        checkout.write("old.json", content)
    status, _, error = checkout.run(*BASELINE)
    assert (status, words in error) == (2, True)
