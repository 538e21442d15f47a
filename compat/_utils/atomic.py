"""Writes files so that a failure leaves the old ones as they were."""

import errno
import os
import shutil
import stat
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from compat._utils.errors import Error, FileFailure

_REMEDIES: dict[int | None, str] = {
    errno.ENOSPC: "Free some space",
    errno.EDQUOT: "Free some space within your quota",
    errno.EFBIG: "Raise the limit on a file's size (ulimit -f)",
    errno.EACCES: "Get permission to write in that folder",
    errno.EPERM: "Get permission to replace files in that folder",
    errno.EROFS: "Mount that file system for writing",
    errno.EEXIST: "Move the file that stands where a folder is needed",
    errno.ENOTDIR: "Move the file that stands where a folder is needed",
    errno.ENOENT: "Create the folder that the path leads to",
    errno.ELOOP: "Remove the link that leads to itself",
    errno.ENAMETOOLONG: "Shorten the name",
    errno.EMFILE: "Close some files or raise their limit (ulimit -n)",
    errno.EBUSY: "Mount the folder and not the single file",
}


def written_path(path: Path) -> Path:
    """The file that a write to `path` replaces, with links and `..` resolved."""
    return Path(os.path.realpath(path))


@contextmanager
def replacing_files(
    directory: Path, *names: str, follow_links: bool = True
) -> Iterator[dict[str, Path]]:
    """Gives a temporary path for each name. Once all are on the disk, each replaces its file."""
    try:
        directory.mkdir(parents=True, exist_ok=True)
        for name in names:
            _check_replaceable(directory / name)
        targets = {name: directory / name for name in names}
        if follow_links:
            targets = {name: written_path(path) for name, path in targets.items()}
        with ExitStack() as cleanup:
            # A rename cannot cross file systems, and a link can, so stage beside each target.
            folders = {
                parent: cleanup.enter_context(
                    tempfile.TemporaryDirectory(dir=parent, prefix=".saving-")
                )
                for parent in {target.parent for target in targets.values()}
            }
            staged = {name: Path(folders[targets[name].parent], name) for name in names}
            yield staged
            for name, target in targets.items():
                _sync(staged[name])
                with suppress(OSError):  # there is no old file, or the file system has no modes
                    if not target.is_symlink():
                        shutil.copymode(target, staged[name])
            for name, target in targets.items():
                staged[name].replace(target)
    except Error:
        raise
    except OSError as error:
        place = directory / names[0] if len(names) == 1 else directory
        remedy = _REMEDIES.get(error.errno, "Try again")
        raise FileFailure(
            f"Cannot save to {place}: {error.strerror or error}. {remedy}, or choose another path."
        ) from error
    for parent in folders:
        with suppress(OSError):  # not every file system can sync a directory
            _sync(parent)


@contextmanager
def replacing_file(path: Path) -> Iterator[BinaryIO]:
    with replacing_files(path.parent, path.name) as staged, staged[path.name].open("wb") as file:
        yield file


def replace_files(directory: Path, contents: Mapping[str, bytes]) -> None:
    """Replaces the files in the order of `contents`."""
    with replacing_files(directory, *contents) as staged:
        for name, content in contents.items():
            staged[name].write_bytes(content)


def _check_replaceable(path: Path) -> None:
    try:
        mode = path.stat().st_mode
    except FileNotFoundError:
        return
    if not stat.S_ISREG(mode):
        kind = "a directory" if stat.S_ISDIR(mode) else "a device, pipe or socket"
        raise FileFailure(f"Cannot save to {path}: it is {kind}. Name a regular file.")


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
