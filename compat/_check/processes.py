"""Shares the files of a large project among the machine's cores."""

import gc
import os
from concurrent.futures import ProcessPoolExecutor
from itertools import repeat
from pathlib import Path

from compat._check.project import Outcome, Project
from compat._check.space import Space

_FILES_WORTH_A_PROCESS = 200
_MOST_PROCESSES = 8


def check_files(files: list[Path], space: Space) -> list[Outcome]:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    count = min(len(files) // _FILES_WORTH_A_PROCESS, cores or 1, _MOST_PROCESSES)
    if count < 2:
        return _check_share(files, space)
    with ProcessPoolExecutor(count) as pool:
        shares = pool.map(_check_share, (files[at::count] for at in range(count)), repeat(space))
        return [outcome for share in shares for outcome in share]


def _check_share(files: list[Path], space: Space) -> list[Outcome]:
    project, thresholds = Project(space), gc.get_threshold()
    gc.set_threshold(200_000)  # collecting among syntax trees would take half of the time
    try:
        return list(map(project.check, files))
    finally:
        gc.set_threshold(*thresholds)
