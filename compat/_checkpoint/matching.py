"""Finds a model's keys among a checkpoint's."""

from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping

from compat._errors import InvalidType, InvalidValue


def find_prefix(
    wanted: Mapping[str, Hashable], keys: Iterable[str], given: str | None, option: str
) -> str:
    """The part of a nested state that has the most of what is wanted, each by any of its keys."""
    if not isinstance(given, str | None):
        raise InvalidType(f"`{option}` is a key such as 'model'; got {given!r}.")
    if given is not None:
        return given.removesuffix(".")
    found: defaultdict[str, set[Hashable]] = defaultdict(set)
    for parts in (key.split(".") for key in keys):
        for cut in range(len(parts)):
            if (rest := ".".join(parts[cut:])) in wanted:
                found[".".join(parts[:cut])].add(wanted[rest])
    counts = Counter({prefix: len(each) for prefix, each in found.items()})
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
