"""Find the imports, attributes and arguments in your code that fail on some release."""

import argparse
import json
import sys
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

from compat._check.diagnostics import Diagnostic
from compat._check.project import FileResult, check_files
from compat._check.settings import Group, group_by_settings
from compat._check.values import PACKAGES, VENDORS
from compat._registry.catalogue.queries import TITLES, load
from compat._utils.errors import printable

_JSON_VERSION = 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Example: compat check src --te '>=2.8,<2.16'. Only the packages that have a range, here "
        "or in pyproject.toml's [tool.compat.check], are checked; if none has, all are."
    )
    parser.add_argument(
        "paths",
        nargs="*",
        type=Path,
        metavar="PATH",
        help="files, notebooks or folders (default: this folder)",
    )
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
    paths = options.paths or [Path()]
    groups = group_by_settings(paths, vars(options))
    results = [result for group in groups for result in check_files(group.files, group.space)]
    files, checked = sum(result.is_python for result in results), _checked_releases(groups)
    diagnostics = sorted(diagnostic for result in results for diagnostic in result.diagnostics)
    findings = [diagnostic for diagnostic in diagnostics if not diagnostic.is_warning]
    warnings = [diagnostic for diagnostic in diagnostics if diagnostic.is_warning]
    if options.json or options.format == "json":
        document = {
            "format_version": _JSON_VERSION,
            "files": files,
            "checked": checked,
            "findings": list(map(asdict, findings)),
            "warnings": list(map(asdict, warnings)),
        }
        print(json.dumps(document, indent=2))
    else:
        render = _as_annotation if options.format == "github" else _as_text
        for warning in warnings:
            print(render(warning), file=sys.stdout if options.format == "github" else sys.stderr)
        for finding in findings:
            print(render(finding))
        against = "; ".join(f"{TITLES[package]} {text}" for package, text in checked.items())
        counts = f"{_count(len(findings), 'finding')} in {_count(files, 'file')}"
        print(f"{counts}, against {against}." if files else "No file was checked.")
    for note in _unread_notes(groups, results):
        print(printable(f"compat check: {note}"), file=sys.stderr)
    if files:
        return 1 if findings else 0
    # pre-commit passes the files of a commit, and the settings may well exclude all of them.
    is_intended = any(group.excluded for group in groups) or all(map(Path.is_file, paths))
    return 0 if is_intended and not any(group.empty for group in groups) else 2


def _checked_releases(groups: list[Group]) -> dict[str, str]:
    """By package, the releases that any of the paths is checked against, as text."""
    ranges: dict[str, int] = defaultdict(int)
    for group in groups:
        for package, releases in group.space.ranges.items():
            ranges[package] |= releases
    return {package: load(package).releases.spell(releases) for package, releases in ranges.items()}


def _unread_notes(groups: list[Group], results: list[FileResult]) -> Iterator[str]:
    """Say what was asked for and not read."""
    for group in groups:
        for folder in group.empty:
            yield (
                f"no file was read in {folder}: it has no .py or .ipynb file outside hidden "
                "folders and virtual environments. Name the folder that holds the code."
            )
        for link in group.links:
            yield f"{link} is a link to a package, and was not read. Name it too, or exclude it."
    if not any(result.is_python for result in results):
        if excluded := sum(group.excluded for group in groups):
            yield f"no file was read: `exclude` leaves out {_count(excluded, 'file')}."
        for result in results:
            yield f"no file was read: the kernel of {result.path} is not Python."


def _as_text(diagnostic: Diagnostic) -> str:
    # GitHub Actions runs a line of output that starts with `::` as a command.
    prefix = "./" if diagnostic.file.lstrip().startswith("::") else ""
    cell = f"cell {diagnostic.cell}:" if diagnostic.cell else ""
    where = f"{prefix}{diagnostic.file}:{cell}{diagnostic.line}:{diagnostic.column}"
    lines = (f"{where}: {diagnostic.kind}: {diagnostic.message}", f"    {diagnostic.replacement}")
    return "\n".join(map(printable, lines))


def _as_annotation(diagnostic: Diagnostic) -> str:
    def escape(text: str, special: str) -> str:
        return printable("".join(f"%{ord(char):02X}" if char in special else char for char in text))

    place = "file=" + escape(diagnostic.file, "%\r\n:,")
    text = escape(f"{diagnostic.message} {diagnostic.replacement}", "%\r\n")
    if diagnostic.cell:  # GitHub would count the lines of the notebook's JSON
        text = f"Cell {diagnostic.cell}, line {diagnostic.line}: {text}"
    else:
        place += f",line={diagnostic.line},col={diagnostic.column}"
    level = "warning" if diagnostic.is_warning else "error"
    return f"::{level} {place},title=compat {diagnostic.kind}::{text}"


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"
