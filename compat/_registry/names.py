"""Turns what a user wrote into the dotted paths worth trying, by our data alone."""

from typing import NamedTuple

from compat._errors import did_you_mean
from compat._registry.symbol_table import SYMBOLS, Symbol

TE_PACKAGES = ("transformer_engine", "transformer_engine_torch")
PACKAGES = (*TE_PACKAGES, "transformers", "peft")


class Candidates(NamedTuple):
    paths: tuple[str, ...]
    advice: str


def _bare_name(path: str) -> str:
    """The path without its modules: `Linear`, or `FP8GlobalStateManager.FP8_ENABLED`."""
    parts = path.split(".")
    first_class = next((at for at, part in enumerate(parts) if part[0].isupper()), -1)
    return ".".join(parts[first_class:])


_BY_NAME: dict[str, Symbol] = {
    name: symbol for symbol in SYMBOLS for path in symbol.paths for name in (path, _bare_name(path))
}


def candidates(name: str) -> Candidates:
    """The name as written, if it is a full path, and then every other path of the same object."""
    parts = name.split(".")
    as_written = (name,) if parts[0] in PACKAGES else ()
    # The longest known prefix decides, so that an attribute of a moved class moves with it.
    for length in range(len(parts), 0, -1):
        if symbol := _BY_NAME.get(".".join(parts[:length])):
            moved = (".".join([path, *parts[length:]]) for path in symbol.paths)
            return Candidates(tuple(dict.fromkeys((*as_written, *moved))), symbol.advice)
    if as_written and parts[0] not in TE_PACKAGES:
        return Candidates(as_written, "")
    bare = {_bare_name(known) for known in _BY_NAME}
    return Candidates(as_written, did_you_mean(parts[-1], bare).strip())
