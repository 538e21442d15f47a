"""Makes a kernel's unwritten output show, for the selftest and the tuner."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def dirty_memory() -> Iterator[None]:
    """torch fills every new buffer with NaN, so that an element left unwritten shows."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)
