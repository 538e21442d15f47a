import json
import re
from textwrap import dedent

import pytest

from compat._cli import main


class Checkout:
    """A project's folder, and `compat check` run inside it."""

    def __init__(self, root, capsys):
        self.root, self._capsys = root, capsys

    def write(self, path, source):
        file = self.root / path
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(source if isinstance(source, bytes) else dedent(source).encode())

    def run(self, *arguments):
        try:
            status = main(["check", *arguments])
        except SystemExit as error:
            status = error.code
        return status, *self._capsys.readouterr()

    def findings(self, *arguments):
        status, out, _ = self.run("--json", *arguments)
        findings = json.loads(out)["findings"]
        assert status == bool(findings)
        return findings

    def fixed(self, source, *arguments):
        """The text after `--fix`, which a second run must leave alone."""
        self.write("code.py", source)
        arguments = ("code.py", "--fix", "--te", ">=2.8", "--transformers", ">=4.57", *arguments)
        assert self.run(*arguments)[0] < 2
        assert "applied 0 fixes" in self.run(*arguments)[2]
        return (self.root / "code.py").read_text()

    def assert_marked(self, source, *arguments):
        """Each line that ends in `# kind first-last` must have that finding, and no other any."""
        self.write("code.py", source)
        marks = (
            (number, *mark)
            for number, line in enumerate(dedent(source).split("\n"), 1)
            for mark in re.findall(r"# (\w+) ([\d.]+)-([\d.]+)", line)
        )
        ranges = arguments or ("--te", ">=2.8,<=2.21", "--transformers", ">=5.0,<5.28")
        found = []
        for finding in self.findings("code.py", *ranges):
            releases = [release.removesuffix(".0") for release in finding["releases"]]
            found.append((finding["line"], finding["kind"], releases[0], releases[-1]))
        assert sorted(found) == sorted(marks)


@pytest.fixture
def checkout(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Checkout(tmp_path, capsys)
