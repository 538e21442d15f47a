"""Freezes the findings of an earlier run, so that only new ones count."""

import json
import os
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from compat._check.diagnostics import Diagnostic
from compat._utils.errors import InvalidValue

JSON_VERSION = 1  # of the command's output, which is what a baseline is


class Baseline:
    """A finding is matched by its file, kind and name, so that it may move to another line."""

    def __init__(self, path: Path) -> None:
        self._lines: dict[tuple[str, ...], list[int]] = defaultdict(list)
        remedy = f"Write it with `compat check --json > {path}`, without --baseline."
        try:
            document = json.loads(path.read_bytes())
            version = document["format_version"]
            for finding in document["findings"] if version == JSON_VERSION else ():
                self._lines[_key(finding)].append(finding["line"])
        except OSError as error:
            raise InvalidValue(f"Cannot read {path}: {error.strerror}. {remedy}") from error
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise InvalidValue(f"{path} is not a baseline. {remedy}") from error
        if version != JSON_VERSION:
            raise InvalidValue(f"{path} has format {version!r}. Upgrade te-compat to read it.")

    def new_among(self, findings: Iterable[Diagnostic]) -> list[Diagnostic]:
        by_key: dict[tuple[str, ...], list[Diagnostic]] = defaultdict(list)
        for finding in findings:
            by_key[_key(asdict(finding))].append(finding)
        new: list[Diagnostic] = []
        for key, alike in by_key.items():
            frozen = self._lines.get(key, [])
            # Of too many alike, those that stayed on their lines are the likeliest to be old.
            lines = set(frozen)
            new += sorted(alike, key=lambda finding: finding.line not in lines)[len(frozen) :]
        return sorted(new)


def _key(finding: dict[str, Any]) -> tuple[str, ...]:
    file = os.path.relpath(finding["file"].replace("\\", "/"))
    return file, finding["kind"], finding["name"] or finding["message"]
