"""Writes files so that a failure leaves the old ones as they were."""

import os
import tempfile
from collections.abc import Mapping
from pathlib import Path

from compat._errors import FileFailure


def replace_files(directory: Path, contents: Mapping[str, bytes]) -> None:
    """Write every file in full, and only then rename each over the old one."""
    try:
        directory.mkdir(parents=True, exist_ok=True)
        for name in contents:
            if (directory / name).is_dir():  # a rename would fail after others had happened
                raise IsADirectoryError(f"{name} is a directory")
        with tempfile.TemporaryDirectory(dir=directory, prefix=".saving-") as staging:
            for name, content in contents.items():
                with Path(staging, name).open("wb") as file:
                    file.write(content)
                    file.flush()
                    os.fsync(file.fileno())
            for name in contents:
                Path(staging, name).replace(directory / name)
    except OSError as error:
        raise FileFailure(
            f"Cannot save to {directory}: {error}. Free some space, or choose another directory."
        ) from error
