"""Named cases, for a command that cannot count on pytest being installed."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from itertools import product
from typing import Any, TypeVar
from unittest import SkipTest

Check = TypeVar("Check", bound=Callable[..., object])


class Suite(dict[str, Callable[[Any], object]]):
    """Each case is called with what it should try, such as a backend. It passes by returning."""

    def case(self, **choices: Iterable[Any]) -> Callable[[Check], Check]:
        """Add the function once for each combination. A mapping's keys name its values."""

        def add(check: Check) -> Check:
            for chosen in product(*(_labelled(*each) for each in choices.items())):
                labels = ", ".join(label for label, _ in chosen)
                name = f"{check.__name__}[{labels}]" if labels else check.__name__
                values = (value for _, value in chosen)
                self[name] = partial(check, **dict(zip(choices, values, strict=True)))
            return check

        return add


def skip_if(condition: object, reason: str) -> None:
    if condition:
        raise SkipTest(reason)  # which pytest knows too


def skip_for(obstacles: Iterable[str]) -> None:
    reason = "; ".join(obstacles)
    skip_if(reason, reason)


def _labelled(name: str, values: Iterable[Any]) -> list[tuple[str, Any]]:
    if isinstance(values, Mapping):
        return list(values.items())
    return [(f"{name}={str(value).removeprefix('torch.')}", value) for value in values]
