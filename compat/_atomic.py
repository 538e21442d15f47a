"""Writes files so that a failure leaves the old ones as they were."""

import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from compat._errors import Error, FileFailure


@contextmanager
def _replacing(directory: Path, *names: str) -> Iterator[Path]:
    """A folder to write the files in. Once all are on the disk, each replaces the old one."""
    try:
        directory.mkdir(parents=True, exist_ok=True)
        for name in names:
            if (directory / name).is_dir():  # a rename would fail after others had happened
                raise IsADirectoryError(f"{name} is a directory")
        with tempfile.TemporaryDirectory(dir=directory, prefix=".saving-") as staging:
            yield Path(staging)
            for name in names:
                _sync(Path(staging, name))
                with suppress(OSError):  # there is no old file, or the file system has no modes
                    shutil.copymode(directory / name, Path(staging, name))
            for name in names:
                Path(staging, name).replace(directory / name)
    except Error:
        raise
    except OSError as error:
        raise FileFailure(
            f"Cannot save to {directory}: {error}. Free some space, or choose another path."
        ) from error
    with suppress(OSError):  # not every file system can sync a directory
        _sync(directory)


@contextmanager
def replacing_file(path: Path) -> Iterator[BinaryIO]:
    with _replacing(path.parent, path.name) as staging, (staging / path.name).open("wb") as file:
        yield file


def replace_files(directory: Path, contents: Mapping[str, bytes]) -> None:
    with _replacing(directory, *contents) as staging:
        for name, content in contents.items():
            (staging / name).write_bytes(content)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
