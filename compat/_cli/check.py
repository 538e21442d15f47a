"""Find the imports, attributes and arguments in your code that fail on some release."""

import argparse
import json
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple

from compat._check.baseline import JSON_VERSION, Baseline
from compat._check.diagnostics import FAILURE_KINDS, Diagnostic
from compat._check.fixes.edits import STYLE_KINDS
from compat._check.fixes.files import Fixer, require_libcst
from compat._check.project import FileResult, check_files
from compat._check.settings import Group, group_by_settings
from compat._check.sources import Unreadable
from compat._check.values import PACKAGES, VENDORS
from compat._registry.catalogue.queries import TITLES, load
from compat._utils.errors import InvalidValue, did_you_mean, printable

_KINDS = (*FAILURE_KINDS, *STYLE_KINDS)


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
    parser.add_argument(
        "--select",
        action="extend",
        type=_parse_kinds,
        metavar="KINDS",
        help=f"the only kinds to report or fix, with commas: ALL, or {', '.join(_KINDS)}",
    )
    parser.add_argument(
        "--baseline", type=Path, metavar="FILE", help="hide the findings of an earlier --json"
    )
    parser.add_argument("--fix", action="store_true", help="rewrite guards, gates and imports")
    parser.add_argument(
        "--unsafe-fixes", action="store_true", help="also apply fixes that change what runs"
    )
    parser.add_argument("--diff", action="store_true", help="only show what --fix would change")


def _parse_kinds(text: str) -> list[str]:
    kinds = [kind.strip() for kind in text.split(",")]
    for kind in kinds:
        if kind not in (*_KINDS, "ALL"):
            hint = did_you_mean(kind, _KINDS) or f" Choose from ALL, {', '.join(_KINDS)}."
            raise argparse.ArgumentTypeError(f"{kind!r} is no kind of finding.{hint}")
    return list(_KINDS) if "ALL" in kinds else kinds


def run(options: argparse.Namespace) -> int:
    paths = options.paths or [Path()]
    groups = group_by_settings(paths, vars(options))
    baseline = Baseline(options.baseline) if options.baseline else None
    is_json, is_fixing = options.json or options.format == "json", options.fix or options.diff
    if options.diff and is_json:
        raise InvalidValue("--diff prints a diff, and not JSON. Leave one of the two out.")
    kinds = options.select or (_KINDS if is_fixing else FAILURE_KINDS)
    fixed, is_complete = _fix(groups, kinds, options) if is_fixing else (0, True)
    results = [result for group in groups for result in check_files(group.files, group.space)]
    files = sum(result.is_python for result in results)
    diagnostics = [diagnostic for result in results for diagnostic in result.diagnostics]
    if options.diff:
        for diagnostic in sorted(d for d in diagnostics if d.kind == "unreadable"):
            _note(f"{_place(diagnostic)}: {diagnostic.message}")
        has_findings = bool(fixed)
    else:
        if not set(kinds).isdisjoint(STYLE_KINDS):
            diagnostics += (d for group in groups for d in Fixer(group, kinds).style_findings())
        warnings = sorted(diagnostic for diagnostic in diagnostics if diagnostic.is_warning)
        found = sorted(d for d in diagnostics if d.kind in (*kinds, "unreadable"))
        findings = baseline.new_among(found) if baseline else found
        report = _Report(files, _checked_releases(groups), findings, warnings)
        if is_json:
            _print_json(report)
        else:
            _print_lines(report, options.format, frozen=len(found) - len(findings))
        has_findings = bool(findings)
    for note in _unread_notes(groups, results):
        _note(note)
    if files:
        return int(has_findings) if is_complete else 2
    # pre-commit passes the files of a commit, and the settings may well exclude all of them.
    is_intended = any(group.excluded for group in groups) or all(map(Path.is_file, paths))
    return 0 if is_intended and not any(group.empty for group in groups) else 2


def _fix(
    groups: list[Group], kinds: Sequence[str], options: argparse.Namespace
) -> tuple[int, bool]:
    """Write or show the fixes. Returns their count, and whether every file took them."""
    require_libcst()
    counts, is_complete = [], True
    for group in groups:
        fixer = Fixer(group, kinds)
        for path in fixer.files:
            try:
                change = fixer.fix(path, options.unsafe_fixes)
                if change.count and options.diff:
                    sys.stdout.buffer.write(change.diff())
                elif change.count:
                    change.write()
                counts += [change.count] if change.count else []
            except Unreadable as error:
                _note(f"{path} was left as it is, since {error}.")
                is_complete = False
    verb = "would apply" if options.diff else "applied"
    fixes = f"{sum(counts)} {'fix' if sum(counts) == 1 else 'fixes'}"
    _note(f"{verb} {fixes} to {_count(len(counts), 'file')}.")
    return sum(counts), is_complete


def _note(text: str) -> None:
    print(printable(f"compat check: {text}"), file=sys.stderr)


class _Report(NamedTuple):
    files: int
    checked: dict[str, str]
    findings: list[Diagnostic]
    warnings: list[Diagnostic]


def _print_json(report: _Report) -> None:
    document = {"format_version": JSON_VERSION, **report._asdict()}
    print(json.dumps(document, indent=2, default=asdict))


def _print_lines(report: _Report, style: str, frozen: int) -> None:
    files, checked, findings, warnings = report
    problems = _group_repeats(findings)
    if style == "github":
        for diagnostic in (*warnings, *findings):
            print(_as_annotation(diagnostic))
    else:
        for repeats in _group_repeats(warnings):
            print(_as_text(repeats), file=sys.stderr)
        for repeats in problems:
            print(_as_text(repeats))
    against = "; ".join(f"{TITLES[package]} {text}" for package, text in checked.items())
    counts = f"{_count(len(findings), 'finding')} in {_count(files, 'file')}"
    summary = f"{counts}, against {against}."
    if len(problems) < len(findings):
        summary += f" They come to {_count(len(problems), 'problem')}."
    if frozen:
        summary += f" The baseline hides {frozen}."
    print(summary if files else "No file was checked.")


def _group_repeats(diagnostics: list[Diagnostic]) -> list[list[Diagnostic]]:
    groups: dict[tuple[str, ...], list[Diagnostic]] = defaultdict(list)
    for diagnostic in diagnostics:
        groups[diagnostic.kind, diagnostic.message, diagnostic.replacement].append(diagnostic)
    return list(groups.values())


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


def _as_text(repeats: list[Diagnostic]) -> str:
    first, *others = repeats
    lines = [f"{_place(first)}: {first.kind}: {first.message}", f"    {first.replacement}"]
    lines += (f"    Also at {_place(other)}" for other in others)
    return "\n".join(map(printable, lines))


def _place(diagnostic: Diagnostic) -> str:
    # GitHub Actions runs a line of output that starts with `::` as a command.
    prefix = "./" if diagnostic.file.lstrip().startswith("::") else ""
    cell = f"cell {diagnostic.cell}:" if diagnostic.cell else ""
    return f"{prefix}{diagnostic.file}:{cell}{diagnostic.line}:{diagnostic.column}"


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
