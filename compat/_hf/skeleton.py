"""Builds a transformers model again without its weights, to see what its constructor computes."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from compat._registry.symbols import resolve


def build_skeleton(model: nn.Module, config: Any, seed: int = 0) -> nn.Module:
    """A new model of the same class, with buffers on the CPU and parameters on the meta device.

    The constructor may write to `config`, so pass a copy. The random state is left as it was.
    """
    without_init = resolve("transformers.modeling_utils.no_init_weights")()
    with (
        parameters_on_meta(),
        torch.device("cpu"),
        torch.random.fork_rng(devices=()),
        without_init,
    ):
        torch.default_generator.manual_seed(seed)
        return type(model)(config)


@contextmanager
def parameters_on_meta() -> Iterator[None]:
    """Move each parameter that this thread registers to the meta device. Buffers stay real."""
    thread = threading.get_ident()

    def move(_: nn.Module, __: str, parameter: nn.Parameter | None) -> Any:
        if parameter is None or parameter.is_meta or threading.get_ident() != thread:
            return None
        moved = nn.Parameter(parameter.to("meta"), parameter.requires_grad)
        vars(moved).update(vars(parameter))
        return moved

    with register_module_parameter_registration_hook(move):
        yield
