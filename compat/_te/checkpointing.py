"""The global state that TE keeps for activation recomputation under delayed scaling."""

import sys
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import compress, count
from traceback import walk_tb
from typing import Any

from compat._environment.te_install import TE_MODULE
from compat._registry.symbols import resolve


class StashedScales:
    """The scales that one forward pass stashed for its recomputation.

    TE keeps a queue for each module, and a recomputation takes the oldest entry. After a forward
    with no backward, or backwards in another order, that entry belongs to another pass.
    """

    def __init__(self) -> None:
        self._taken: list[tuple[deque[Any], list[Any]]] = []

    @contextmanager
    def taking(self) -> Iterator[None]:
        """Remove from TE's queues whatever the `with` block adds to them."""
        before = {index: len(queue) for index, queue in _filled_queues()}
        try:
            yield
        finally:
            for index, queue in _filled_queues():
                added = len(queue) - before.get(index, 0)
                self._taken.append((queue, [queue.pop() for _ in range(added)]))

    def put_first(self) -> None:
        while self._taken:
            queue, newest_first = self._taken.pop()
            queue.extendleft(newest_first)


@contextmanager
def without_unneeded_transposes() -> Iterator[None]:
    """Make the first run save the same tensors as the second.

    For the reentrant checkpoint, these modules transpose their FP8 weight in the first run even if
    the input needs no gradient. The non-reentrant checkpoint matches saved tensors by position.
    """
    name = "is_fp8_activation_recompute_enabled"
    modules = (
        sys.modules.get(f"{TE_MODULE}.module.{file}") for file in ("linear", "grouped_linear")
    )
    originals = {module: getattr(module, name) for module in modules if hasattr(module, name)}
    for module in originals:
        setattr(module, name, lambda: False)
    try:
        yield
    finally:
        for module, original in originals.items():
            setattr(module, name, original)


def lacks_stashed_scales(error: LookupError) -> bool:
    """Whether TE raised it on finding no scales for a recomputation."""
    *_, (frame, _) = walk_tb(error.__traceback__)
    return frame.f_code.co_name == "get_old_fp8_meta_tensors_for_recompute"


def delayed_autocasts() -> list[object]:
    """A token for each `autocast` that has run delayed scaling. Entering it makes a new one."""
    if (state := _global_state()) is None:
        return []
    autocasts = state.autocast_arguments.items()
    return [token for key, token in autocasts if f"forward_{key}" in state.global_amax_buffer]


def _filled_queues() -> list[tuple[int, deque[Any]]]:
    queues = _global_state().fp8_tensors_recompute_buffer
    return [(index, queues[index]) for index in compress(count(), queues)]


def _global_state() -> Any:
    manager = resolve("FP8GlobalStateManager", None) if TE_MODULE in sys.modules else None
    return getattr(manager, "quantization_state", manager)  # older releases use the class itself
