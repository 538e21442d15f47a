"""`use_experts`: the block as an entry in transformers' registry of experts implementations."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack

from torch import nn

from compat._backends.experts.block import why_unfused
from compat._backends.experts.modules import (
    BACKEND,
    experts_of,
    forget_unused_gate,
    is_experts,
    run_module,
)
from compat._backends.experts.quantizing import quantize_experts
from compat._backends.grouped_gemm.arguments import requested_backend
from compat._backends.quantized.quantizing import require_format
from compat._errors import InvalidValue, Unsupported
from compat._handle import Handle, set_attribute
from compat._modules import base_modules
from compat._registry.symbols import resolve
from compat._sharding import is_sharded

_NAME = "compat"
_REGISTRATION = "_compat_registration"
_REGISTRY = "transformers.integrations.moe.ALL_EXPERTS_FUNCTIONS"
_CHOICE = "_experts_implementation_internal"  # the public setter would change sub-configs too


class _Registration:
    """Registers the block when it is made, and again wherever a model with it is unpickled."""

    def __init__(self) -> None:
        resolve(_REGISTRY).register(_NAME, run_module)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _Registration, ()


class ExpertsHandle(Handle):
    """`converted` names the experts modules. `unfused` says why any would now be composed."""

    def __init__(
        self, undo: Callable[[], object], converted: tuple[str, ...], unfused: Mapping[str, str]
    ) -> None:
        super().__init__(undo)
        self.converted, self.unfused = converted, unfused


def use_experts(
    model: nn.Module | None = None, *, backend: str = "auto", quantize: str | None = None
) -> ExpertsHandle:
    """Run a transformers model's experts on the fused block. `backend` is as in `grouped_mm`.

    With or without a model, it makes `experts_implementation="compat"` known to transformers.
    `quantize` names a format in which the experts' weights are then held, frozen.
    """
    chosen = requested_backend(backend)
    if quantize is not None:
        require_format(quantize)
    if model is None and backend != "auto":
        raise InvalidValue("`backend` is kept on a model. Pass one, or set COMPAT_GROUPED_GEMM.")
    if model is None and quantize is not None:
        raise InvalidValue("`quantize` changes a model's weights. Pass the model.")
    # The name stays after `undo`, since copies of the model and other models may use it.
    registration = _Registration()
    modules = {} if model is None else _experts_modules(model)
    with ExitStack() as restore:
        for module in modules.values():
            restore.callback(forget_unused_gate, module)
        if model is not None and quantize is not None:
            quantize_experts(model, modules, quantize, restore)
        reasons = {
            name: why_unfused(experts_of(module), weight.dtype, chosen)
            for name, module in modules.items()
            if not is_sharded(weight := module.get_parameter("down_proj"))
        }
        for config in {id(module.config): module.config for module in modules.values()}.values():
            restore.callback(set_attribute(config, _CHOICE, _NAME))
        for module in modules.values():
            restore.callback(set_attribute(module, BACKEND, backend))
            restore.callback(set_attribute(module, _REGISTRATION, registration))
        unfused = {name: why for name, why in reasons.items() if why}
        return ExpertsHandle(restore.pop_all().close, tuple(modules), unfused)


def _experts_modules(model: nn.Module) -> dict[str, nn.Module]:
    modules = {name: each for name, each in base_modules(model).items() if is_experts(each)}
    if not modules:
        raise InvalidValue(
            f"{type(model).__name__} has no experts that go through transformers' registry. Either "
            "it is no MoE model, or its family joins the registry in a later release, if at all."
        )
    for name, module in modules.items():
        if (dtype := module.get_parameter("down_proj").dtype).itemsize == 1:
            raise Unsupported(f"{name!r} holds {dtype} weights. Load the model in 16 or 32 bits.")
    return modules
