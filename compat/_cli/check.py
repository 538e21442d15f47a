"""Find the imports, attributes and arguments in your code that fail on some release."""

import argparse
import json
import sys
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

from compat._check.findings import Finding
from compat._check.processes import check_files
from compat._check.project import Outcome
from compat._check.reading import Listing
from compat._check.settings import group_by_settings
from compat._check.space import PACKAGES, VENDORS
from compat._registry.catalogue.queries import TITLES, load
from compat._utils.printable import printable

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
    listings = [group.listing for group in groups]
    outcomes = [
        outcome for listing, space in groups for outcome in check_files(listing.files, space)
    ]
    files = sum(outcome.is_python for outcome in outcomes)
    findings = sorted(finding for outcome in outcomes for finding in outcome.findings)
    warnings = sorted(warning for outcome in outcomes for warning in outcome.warnings)
    ranges: dict[str, int] = defaultdict(int)
    for package, releases in (pair for group in groups for pair in group.space.ranges.items()):
        ranges[package] |= releases
    checked = {package: load(package).releases.spell(held) for package, held in ranges.items()}
    if options.json or options.format == "json":
        document = {"format_version": _JSON_VERSION, "files": files, "checked": checked}
        reported = {
            "findings": list(map(asdict, findings)),
            "warnings": list(map(asdict, warnings)),
        }
        print(json.dumps(document | reported, indent=2))
    else:
        show = _as_annotation if options.format == "github" else _as_text
        for warning in warnings:
            print(show(warning), file=sys.stdout if options.format == "github" else sys.stderr)
        for finding in findings:
            print(show(finding))
        against = "; ".join(f"{TITLES[package]} {text}" for package, text in checked.items())
        summary = (
            f"{_count(len(findings), 'finding')} in {_count(files, 'file')}, against {against}."
        )
        print(summary if files else "No file was checked.")
    for note in _unread(listings, outcomes):
        print(printable(f"compat check: {note}"), file=sys.stderr)
    if files:
        return 1 if findings else 0
    # pre-commit passes the files of a commit, and the settings may well exclude all of them.
    is_intended = any(listing.excluded for listing in listings) or all(map(Path.is_file, paths))
    return 0 if is_intended and not any(listing.empty for listing in listings) else 2


def _unread(listings: list[Listing], outcomes: list[Outcome]) -> Iterator[str]:
    """Says what was asked for and not read."""
    for listing in listings:
        for folder in listing.empty:
            yield (
                f"no file was read in {folder}: it has no .py or .ipynb file outside hidden "
                "folders and virtual environments. Name the folder that holds the code."
            )
        for link in listing.links:
            yield f"{link} is a link to a package, and was not read. Name it too, or exclude it."
    if not any(outcome.is_python for outcome in outcomes):
        if excluded := sum(listing.excluded for listing in listings):
            yield f"no file was read: `exclude` leaves out {_count(excluded, 'file')}."
        for outcome in outcomes:
            yield f"no file was read: the kernel of {outcome.path} is not Python."


def _as_text(finding: Finding) -> str:
    # GitHub Actions runs a line of output that starts with `::` as a command.
    file = f"./{finding.file}" if finding.file.lstrip().startswith("::") else finding.file
    cell = f"cell {finding.cell}:" if finding.cell else ""
    where = f"{file}:{cell}{finding.line}:{finding.column}"
    lines = (f"{where}: {finding.kind}: {finding.message}", f"    {finding.replacement}")
    return "\n".join(map(printable, lines))


def _as_annotation(finding: Finding) -> str:
    def escape(text: str, special: str) -> str:
        return printable("".join(f"%{ord(char):02X}" if char in special else char for char in text))

    place = "file=" + escape(finding.file, "%\r\n:,")
    text = escape(f"{finding.message} {finding.replacement}", "%\r\n")
    if finding.cell:  # GitHub would count the lines of the notebook's JSON
        text = f"Cell {finding.cell}, line {finding.line}: {text}"
    else:
        place += f",line={finding.line},col={finding.column}"
    level = "warning" if finding.kind == "unchecked" else "error"
    return f"::{level} {place},title=compat {finding.kind}::{text}"


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"
