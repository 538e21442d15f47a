"""Builds a transformers model again without its weights, to see what its constructor computes."""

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
        register_module_parameter_registration_hook(_on_meta),
        torch.device("cpu"),
        torch.random.fork_rng(devices=()),
        without_init,
    ):
        torch.default_generator.manual_seed(seed)
        return type(model)(config)


def _on_meta(_: nn.Module, __: str, parameter: nn.Parameter | None) -> Any:
    if parameter is not None and not parameter.is_meta:
        return nn.Parameter(parameter.to("meta"), requires_grad=False)
    return parameter
