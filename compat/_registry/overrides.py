"""Answers that the user has forced, for the whole process."""

from collections.abc import Callable

from compat._errors import InvalidType, InvalidValue, did_you_mean
from compat._handle import Handle
from compat._registry.capability_table import CAPABILITIES

# Latest last. Each is a separate object, so that they can be undone in any order.
_layers: list[dict[str, bool]] = []
# What to call after a change: each forgets the choices that it made from earlier answers.
listeners: list[Callable[[], object]] = []


def override(**answers: bool) -> Handle:
    """Force what `supports` and the backends take these capabilities to be."""
    for capability, answer in answers.items():
        check_capability(capability)
        if not isinstance(answer, bool):
            raise InvalidType(f"Override {capability} with True or False; got {answer!r}.")
    _set_layers([*_layers, answers])
    return Handle(lambda: _set_layers([layer for layer in _layers if layer is not answers]))


def forced(capability: str) -> bool | None:
    for layer in reversed(_layers):
        if capability in layer:
            return layer[capability]
    return None


def check_capability(name: str) -> None:
    if not isinstance(name, str) or name not in CAPABILITIES:
        raise InvalidValue(
            f"There is no capability {name!r}.{did_you_mean(str(name), CAPABILITIES)} "
            f"They are {', '.join(CAPABILITIES)}."
        )


def _set_layers(layers: list[dict[str, bool]]) -> None:
    _layers[:] = layers
    for forget in listeners:
        forget()
