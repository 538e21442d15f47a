"""`resolve`: upstream's own object, wherever this release keeps it."""

import sys
import warnings
from typing import Any

from compat._environment.importing import Failure, import_failure
from compat._environment.packages import load_package
from compat._environment.te_build import TE_MODULE, load_te
from compat._errors import InvalidType, InvalidValue, Unavailable, did_you_mean
from compat._registry.lookup import Reader, find
from compat._registry.names import PACKAGES, TE_PACKAGES, candidates


class _Required:
    def __repr__(self) -> str:
        return "<required>"


class _Broken(Unavailable):
    """The name may well exist, but the code that would define it fails to import."""

    cause: str


_REQUIRED: Any = _Required()
_readers: dict[str, Reader] = {}
# For each name not found, how many modules were loaded then: a later import may bring it.
_missed_at: dict[str, int] = {}
_warned_of: set[str] = set()


def resolve(name: str, default: Any = _REQUIRED) -> Any:
    """Return upstream's own object for a bare name, or for any dotted path that it has had.

    Raises `Unavailable` if the name or its package is absent or broken. With `default`, returns
    that instead, and warns once of a broken package.
    """
    if not isinstance(name, str):
        raise InvalidType(f"resolve takes a name as a string, such as 'Linear'; got {name!r}.")
    if name in _readers:
        try:
            return _readers[name]()
        except AttributeError:  # deleted since
            _readers.pop(name, None)
    if default is not _REQUIRED and _missed_at.get(name) == len(sys.modules):
        return default
    try:
        read = _readers[name] = _locate(name)
    except Unavailable as error:
        if default is _REQUIRED:
            raise
        if isinstance(error, _Broken) and error.cause not in _warned_of:
            _warned_of.add(error.cause)
            warnings.warn(f"{error}\nUsing the default instead.", RuntimeWarning, stacklevel=2)
        _missed_at[name] = len(sys.modules)
        return default
    return read()


def _locate(name: str) -> Reader:
    if not all(part.isidentifier() for part in name.split(".")):
        raise InvalidValue(f"{name!r} is neither a name nor a dotted path, such as 'Linear'.")
    paths, advice = candidates(name)
    if not paths:
        raise Unavailable(
            f"{name!r} is not a name that te-compat knows. {advice}".rstrip()
            + f" A full path that starts with one of {', '.join(PACKAGES)} works for any name.",
            name=name,
        )
    installed = _require_package(name, paths[0].partition(".")[0])
    for path in paths:
        try:
            read = find(path)
        except Exception as error:
            cause = Failure.of(error).description
            raise _broken(name, f"importing {path} from {installed} fails: {cause}") from error
        if read is not None:
            return read
    parent, _, last = name.rpartition(".")
    if not advice and parent in sys.modules:
        advice = did_you_mean(last, dir(sys.modules[parent])).strip()
    raise Unavailable(f"{name!r} does not exist in {installed}. {advice}".rstrip(), name=name)


def _require_package(name: str, top: str) -> str:
    """Import the package, and return its name and version for messages."""
    is_te = top in TE_PACKAGES
    package = load_te() if is_te else load_package(top)
    title = "Transformer Engine" if is_te else top
    if package.state == "absent":
        extra = "te" if is_te else "hf"
        raise Unavailable(
            f"{name!r} needs {title}, which is not installed. "
            f"Install it, or te-compat's `{extra}` extra.",
            name=name,
        )
    installed = f"{title} {package.version or '(unknown version)'}"
    installed += f" for {package.vendor}" if package.vendor else ""
    if package.state == "broken":
        failure = import_failure(TE_MODULE if is_te else top)
        cause = f"{installed} is broken. {package.problem}.\nTo fix it: {package.remedy}"
        raise _broken(name, cause) from (failure.error if failure else None)
    return installed


def _broken(name: str, cause: str) -> _Broken:
    error = _Broken(f"{name!r} is unavailable: {cause}", name=name)
    error.cause = cause
    return error
