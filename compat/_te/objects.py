"""Recognizes Transformer Engine's objects, without importing TE for a model that has none."""

import sys
from typing import Any

from compat._environment.te_install import TE_MODULE
from compat._registry.symbols import resolve
from compat._utils.compiling import constant_when_compiled

# A GEMM's scales. Forward: input, weight, output. Backward: grad_output, grad_input.
SLOTS_PER_GEMM = {"scaling_fwd": 3, "scaling_bwd": 2}


@constant_when_compiled  # or Dynamo guards on the number of modules, and any import recompiles
def _te_is_imported() -> bool:
    return TE_MODULE in sys.modules


def is_te(value: object, name: str) -> bool:
    """Whether the value is an instance of TE's class of that name."""
    return _te_is_imported() and isinstance(value, resolve(name, ()))


def fp8_is_enabled() -> bool:
    """Whether the caller runs inside TE's `autocast`, with a recipe switched on."""
    manager = resolve("FP8GlobalStateManager", None) if _te_is_imported() else None
    return manager is not None and bool(manager.is_fp8_enabled())


def holds_te_modules(model: Any) -> bool:
    if not _te_is_imported():
        return False
    base = resolve("TransformerEngineBaseModule", ())
    return any(isinstance(module, base) for module in model.modules())


def forget_cached_weights(module: object) -> None:
    """Drop the FP8 copy that TE reuses while `is_first_microbatch` is False."""
    getattr(module, "_fp8_workspaces", {}).clear()


def ignore_dtypes_of_children(module: Any) -> None:
    """Skip TE's dtype check, which covers adapters too, by presetting `activation_dtype`."""
    for parameter in module._parameters.values():
        if parameter is not None:
            if module.activation_dtype != parameter.dtype:
                module.activation_dtype = parameter.dtype
            return
