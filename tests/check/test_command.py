import json
import os

import pytest

BAD = "from transformer_engine.pytorch import autocast\n"
RANGE = ("--te", ">=2.8")


def places(findings):
    return [(finding["file"], finding["line"], finding["kind"]) for finding in findings]


def test_text_json_and_annotations(checkout):
    checkout.write("a,b.py", f"\n{BAD}")
    status, text, _ = checkout.run(*RANGE)
    assert status == 1
    assert text.startswith("a,b.py:2:40: import: transformer_engine.pytorch.autocast cannot be")
    assert "1 finding in 1 file, against Transformer Engine 2.8.0 to" in text
    annotation = checkout.run(*RANGE, "--format", "github")[1].splitlines()[0]
    assert annotation.startswith("::error file=a%2Cb.py,line=2,col=40,title=compat import::trans")
    document = json.loads(checkout.run(*RANGE, "--format", "json")[1])
    assert (document["format_version"], document["files"]) == (1, 1)
    (finding,) = document["findings"]
    assert (finding["name"], finding["releases"]) == (
        "transformer_engine.pytorch.autocast",
        ["2.8.0"],
    )
    assert checkout.run("--te", ">=2.9")[0] == 0


def test_it_needs_nothing_installed(machine):
    machine.write("project/code.py", BAD)
    done = machine.python("-m", "compat", "check", "project", *RANGE)
    assert (done.returncode, done.stderr) == (1, "")


@pytest.mark.parametrize(
    "source",
    [
        b"\xef\xbb\xbf# a BOM\n" + BAD.encode(),
        b"# CRLF\r\n" + BAD.encode().replace(b"\n", b"\r\n"),
        b"# CR\r" + BAD.encode().replace(b"\n", b"\r"),
        b"# coding: latin-1\n" + BAD.encode() + b"name = '\xe9\\d'\n",
        "# a form feed \x0c and a line separator \u2028\n".encode() + BAD.encode(),
    ],
)
def test_each_way_to_encode_a_file(checkout, source):
    checkout.write("code.py", source)
    assert places(checkout.findings(*RANGE)) == [("code.py", 2, "import")]
    checkout.write("code.py", source.replace(b"autocast", b"autocast  # compat: ignore"))
    assert checkout.findings(*RANGE) == []


@pytest.mark.parametrize("start", [b"", b"import transformer_engine\n"])
@pytest.mark.parametrize(
    ("source", "why"),
    [
        (b"def (:\n", "cannot parse"),
        (b"x = 1\0\n", "cannot"),
        (b"x = '\xff'\n", "cannot be read"),
        (b"x = " + b"(" * 5000 + b")" * 5000, "nested"),
        (b"x = y" + b".y" * 20000, "nested"),
        (b"#" * 5_000_000, "larger than 4 MiB"),
    ],
    ids=["syntax", "null", "bytes", "brackets", "chain", "size"],
)
def test_a_file_that_cannot_be_read_is_named_and_the_rest_go_on(checkout, start, source, why):
    checkout.write("a.py", start + source)
    checkout.write("b.py", BAD)
    first, second = checkout.findings(*RANGE)
    assert (first["file"], first["kind"], second["file"]) == ("a.py", "unreadable", "b.py")
    assert why in first["message"]


def test_a_pipe_or_a_broken_link_is_unreadable(checkout):
    os.mkfifo(checkout.root / "pipe.py")
    (checkout.root / "dangling.py").symlink_to("nowhere")
    (checkout.root / "loop").symlink_to(".")
    expected = [("dangling.py", 1, "unreadable"), ("pipe.py", 1, "unreadable")]
    assert places(checkout.findings(*RANGE)) == expected


def test_environments_and_hidden_folders_are_skipped_and_no_file_counts_twice(checkout):
    for path in (".git/a.py", "env/lib/a.py", "x/site-packages/a.py", "src/a.py", "notes.txt"):
        checkout.write(path, BAD)
    checkout.write("env/pyvenv.cfg", "")
    assert places(checkout.findings(".", "src", "src/a.py", *RANGE)) == [("src/a.py", 1, "import")]


@pytest.mark.slow
def test_a_project_large_enough_for_several_processes(checkout):
    for number in range(450):
        checkout.write(f"{number:03}.py", BAD * (number % 3 == 0))
    assert [finding["file"] for finding in checkout.findings(*RANGE)] == [
        f"{number:03}.py" for number in range(0, 450, 3)
    ]


def test_defaults_come_from_pyproject_and_options_win(checkout):
    checkout.write(
        "sub/pyproject.toml", '[tool.compat.check]\nte = ">=2.8"\nexclude = ["old/", "*_pb.py"]'
    )
    for path in ("sub/a.py", "sub/old/a.py", "sub/x/a_pb.py"):
        checkout.write(path, BAD + "from transformers import HybridCache")
    assert places(checkout.findings("sub")) == [("sub/a.py", 1, "import")]
    assert checkout.findings("sub/old/a.py") == []
    assert checkout.findings("sub", "--te", ">=2.9") == []
    assert len(checkout.findings("sub", "--transformers", ">=5")) == 2
    assert checkout.findings("sub", "--exclude", "a.py") == []


def test_each_path_uses_its_own_pyproject(checkout):
    checkout.write("new/pyproject.toml", '[tool.compat.check]\nte = ">=2.9"')
    for path in ("new/a.py", "other/a.py", "other/b.py"):
        checkout.write(path, BAD)
    findings = checkout.findings("new/a.py", "other", "--exclude", "./other/b.py")
    assert places(findings) == [("other/a.py", 1, "import")]


def test_with_no_range_all_releases_of_all_packages_count(checkout):
    checkout.write("a.py", BAD + "from transformers import HybridCache")
    assert [finding["releases"][0] for finding in checkout.findings()] == ["2.1.0", "5.0.0"]


@pytest.mark.parametrize(
    ("arguments", "settings", "message"),
    [
        (["missing"], "", "no file or folder 'missing'"),
        (["--te", "2.8"], "", "not a range, such as"),
        (["--te", ">=99"], "", "It knows Transformer Engine 2.1.0 to"),
        ([], "[tool.compat.check]\ntransformer = '>=5'", "Did you mean 'transformers'?"),
        ([], "[tool.compat.check]\nte = 2.8", "must be a string"),
        ([], "[tool.compat.check]\nexclude = 'old'", "must be a list of strings"),
        ([], "[tool.compat.check]\nvendor = 'amd'", "one of cuda, rocm, any"),
        ([], "[tool", "cannot be read"),
    ],
)
def test_wrong_usage(checkout, arguments, settings, message):
    checkout.write("pyproject.toml", settings)
    status, _, error = checkout.run(*arguments)
    assert (status, message in error) == (2, True)
