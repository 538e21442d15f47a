"""Finds a model's keys among a checkpoint's."""

from collections import Counter
from collections.abc import Collection, Iterable

from compat._errors import InvalidType, InvalidValue


def find_prefix(
    wanted: Collection[str], keys: Iterable[str], given: str | None, option: str
) -> str:
    """The key of the nested state under which most of the wanted keys are."""
    if not isinstance(given, str | None):
        raise InvalidType(f"`{option}` is a key such as 'model'; got {given!r}.")
    if given is not None:
        return given.removesuffix(".")
    counts = Counter[str]()
    for parts in (key.split(".") for key in keys):
        found = (cut for cut in range(len(parts)) if ".".join(parts[cut:]) in wanted)
        counts.update(".".join(parts[:cut]) for cut in found)
    most = max(counts.values(), default=0)
    if counts[""] == most:
        return ""
    best = [prefix for prefix, count in counts.items() if count == most]
    if len(best) > 1:
        raise InvalidValue(
            f"The checkpoint has a match under each of {some(best)}. Pass `{option}`."
        )
    return best[0]


def some(keys: Collection[str], count: int = 5) -> str:
    more = f" and {len(keys) - count} more" if len(keys) > count else ""
    return ", ".join(map(repr, list(keys)[:count])) + more
