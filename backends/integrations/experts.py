"""`use_experts`: finds each framework's experts, and hands them to its integration."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from weakref import WeakValueDictionary, ref

from torch import nn

from compat._backends.expert_modules import BACKEND, is_experts, is_selected
from compat._backends.grouped_gemm.api import requested_backend
from compat._backends.integrations import automodel, transformers
from compat._backends.integrations.megatron import experts as megatron
from compat._backends.integrations.peft.stock_lora import unfolded_adapters
from compat._quant.formats import weight_format
from compat._utils.errors import InvalidValue, Unsupported
from compat._utils.handle import Handle
from compat._utils.modules import base_modules


class ExpertsHandle(Handle):
    """`converted` names the experts modules. `unfused` says why any does not run fused."""

    def __init__(
        self,
        undo: Callable[[], object],
        converted: tuple[str, ...],
        unfused: Mapping[str, str],
        model: nn.Module | None = None,
    ) -> None:
        super().__init__(undo)
        self.converted, self._unfused = converted, unfused
        self._model = None if model is None else ref(model)
        modules = {} if model is None else base_modules(model)
        self._modules = WeakValueDictionary({name: modules[name] for name in converted})

    @property
    def unfused(self) -> Mapping[str, str]:
        """As it stands now, since PEFT's adapters may come after `use_experts`."""
        model = None if self._model is None else self._model()
        of_peft = {} if model is None else unfolded_adapters(model)
        found = dict(self._unfused)
        for name, module in self._modules.items():
            why = of_peft.get(module)
            if BACKEND in vars(module) and is_experts(module) and not is_selected(module):
                why = "the config names another implementation now"
            if why:
                found[name] = f"{found[name]}; {why}" if name in found else why
        return found


def use_experts(
    model: nn.Module | None = None,
    *,
    backend: str = "auto",
    quantize: str | None = None,
    fp8_dgrad: bool = False,
) -> ExpertsHandle:
    """Run the experts of a transformers, Megatron or Automodel model on the fused block.

    `backend` is as in `grouped_mm`. `quantize` names a format in which transformers' experts are
    then held, frozen, and `fp8_dgrad` is as in `quantize`. For those, or with no model, it makes
    `experts_implementation="compat"` known to transformers. PEFT's LoRA on those experts, added
    before or after, runs in the block too.
    """
    requested_backend(backend)
    if fp8_dgrad and quantize is None:
        raise InvalidValue("`fp8_dgrad` is an option of quantize='fp8'. Pass that too.")
    format = None if quantize is None else weight_format(quantize, fp8_dgrad)
    if model is None:
        if backend != "auto":
            raise InvalidValue(
                "`backend` is kept on a model. Pass one, or set COMPAT_GROUPED_GEMM."
            )
        if quantize is not None:
            raise InvalidValue("`quantize` changes a model's weights. Pass the model.")
        transformers.register()
        return ExpertsHandle(lambda: None, (), {})

    modules = base_modules(model)
    of_transformers, of_megatron, of_automodel = (
        {name: module for name, module in modules.items() if recognizes(module)}
        for recognizes in (is_experts, megatron.is_experts, automodel.is_experts)
    )
    if not (converted := (*of_transformers, *of_megatron, *of_automodel)):
        raise InvalidValue(
            f"{type(model).__name__} has no experts that go through transformers' registry, and "
            f"none of Llama 4's, Megatron's or Automodel's. {_what_it_has(modules)}"
        )
    if quantize is not None and (of_megatron or of_automodel):
        raise Unsupported(
            "`quantize` is for transformers' experts. Megatron and Automodel keep their own "
            "parameters and checkpoints, so leave it out."
        )
    unfused: dict[str, str] = {}
    with ExitStack() as restore:
        reasons = {n: automodel.convert(m, backend, restore) for n, m in of_automodel.items()}
        if of_transformers:
            reasons |= transformers.convert(model, of_transformers, backend, format, restore)
        unfused |= {name: why for name, why in reasons.items() if why}
        for name, module in of_megatron.items():
            megatron.convert(module, backend, name, unfused, restore)
        return ExpertsHandle(restore.pop_all().close, converted, unfused, model)


def _what_it_has(modules: Mapping[str, nn.Module]) -> str:
    for name, module in modules.items():
        if type(module).__name__.endswith("Experts") or name.rpartition(".")[2] == "experts":
            return (
                f"Its {type(module).__name__} at {name!r} is not supported. Upgrade transformers, "
                "in case the family has joined the registry, or call compat.moe_mlp in its forward."
            )
    return "It seems to be no MoE model."
