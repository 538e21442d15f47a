"""Tries each native package once, and remembers how that went."""

import importlib
import importlib.util
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Failure:
    description: str
    error: BaseException | None = None

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        root = error
        while root.__cause__ is not None:
            root = root.__cause__
        parts = [
            f"{type(each).__name__}: {each}".rstrip(": ") for each in dict.fromkeys((error, root))
        ]
        return cls(", caused by ".join(parts), error)


# A second attempt would meet half-loaded libraries and hide the first cause.
_outcomes: dict[str, Failure | None] = {}


def import_failure(module: str) -> Failure | None:
    """Import the module; return why that failed, or None if it worked."""
    if module not in _outcomes:
        try:
            importlib.import_module(module)
        except KeyboardInterrupt:
            raise
        except BaseException as error:  # native loaders raise anything, SystemExit included
            _outcomes.setdefault(module, Failure.of(error))
        else:
            _outcomes.setdefault(module, None)
    return _outcomes[module]


def assume_failure(module: str, description: str) -> None:
    """Never import this module here: it crashed or hung in another process."""
    _outcomes[module] = Failure(description)


def package_directory(package: str) -> Path | None:
    """Where a top-level package lives. A bare folder, as an uninstall leaves, is no package."""
    try:
        spec = importlib.util.find_spec(package)
    except (ImportError, ValueError):
        return None
    return Path(spec.origin).parent if spec and spec.origin else None
