"""Find the imports, attributes and arguments in your code that fail on some release."""

import argparse
import json
import sys
from collections import defaultdict
from dataclasses import asdict
from pathlib import Path

from compat._check.findings import Finding
from compat._check.processes import check_files
from compat._check.settings import group_by_settings
from compat._check.space import PACKAGES, VENDORS
from compat._registry.catalogue.queries import TITLES, load

_JSON_VERSION = 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Example: compat check src --te '>=2.8,<2.16'. Only the packages that have a range, here "
        "or in pyproject.toml's [tool.compat.check], are checked; if none has, all are."
    )
    parser.add_argument("paths", nargs="*", type=Path, metavar="PATH", help="default: this folder")
    for option, package in PACKAGES.items():
        text = f"the releases of {TITLES[package]} to check against, as pip spells them"
        parser.add_argument(f"--{option}", metavar="RANGE", help=text)
    parser.add_argument("--vendor", choices=VENDORS, help="whose builds of TE (default: any)")
    parser.add_argument("--exclude", action="append", metavar="GLOB", help="paths to leave out")
    parser.add_argument(
        "--format",
        choices=("text", "json", "github"),
        default="text",
        help="github prints annotations (default: text)",
    )


def run(options: argparse.Namespace) -> int:
    groups = group_by_settings(options.paths or [Path()], vars(options))
    files = [file for group in groups for file in group.files]
    findings = sorted(finding for group in groups for finding in check_files(*group))
    ranges: dict[str, int] = defaultdict(int)
    for package, releases in (each for group in groups for each in group.space.ranges.items()):
        ranges[package] |= releases
    checked = {package: load(package).releases.spell(each) for package, each in ranges.items()}
    if options.json or options.format == "json":
        document = {"format_version": _JSON_VERSION, "files": len(files), "checked": checked}
        print(json.dumps(document | {"findings": list(map(asdict, findings))}, indent=2))
    else:
        for finding in findings:
            _print(_as_annotation(finding) if options.format == "github" else _as_text(finding))
        against = "; ".join(f"{TITLES[package]} {text}" for package, text in checked.items())
        _print(f"{_count(findings, 'finding')} in {_count(files, 'file')}, against {against}.")
    return 1 if findings else 0


def _as_text(finding: Finding) -> str:
    where = f"{finding.file}:{finding.line}:{finding.column}"
    return f"{where}: {finding.kind}: {finding.message}\n    {finding.replacement}"


def _as_annotation(finding: Finding) -> str:
    def escape(text: str, special: str) -> str:
        return "".join(f"%{ord(each):02X}" if each in special else each for each in text)

    file = escape(finding.file, "%\r\n:,")
    text = escape(f"{finding.message} {finding.replacement}", "%\r\n")
    place = f"file={file},line={finding.line},col={finding.column}"
    return f"::error {place},title=compat {finding.kind}::{text}"


def _count(things: list[Finding] | list[Path], noun: str) -> str:
    return f"{len(things)} {noun}{'s' * (len(things) != 1)}"


def _print(text: str) -> None:
    """A file's name need not be valid in the terminal's encoding."""
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding))
