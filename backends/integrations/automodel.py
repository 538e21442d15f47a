"""NeMo Automodel's grouped experts on the expert block, with LoRA folded in.

Their weights are `[E,H,2I]` and `[E,I,H]`, and DTensors under expert parallelism. The exchange of
tokens stays Automodel's: only the computation between its two halves is replaced.
"""

from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from compat._backends.activations import Activation, recognize
from compat._backends.expert_modules import ACTIVATION, BACKEND, forget_unused_activation
from compat._backends.grouped_gemm.api import requested_backend
from compat._backends.grouped_gemm.arguments import as_offsets
from compat._backends.lora.adapter import adapters_of
from compat._backends.lora.forwards import as_one_lora
from compat._backends.lora.frameworks import ROUTER_BIAS, Framework, framework_of
from compat._backends.lora.sites import Kind, Site
from compat._backends.lora.subclasses import Forward
from compat._backends.lora.update import Updates
from compat._backends.moe.block import run_block, run_sorted, why_unfused
from compat._backends.moe.operands import Experts, Projection, cast
from compat._registry.symbols import resolve
from compat._utils.distributed import is_sharded, local_shard
from compat._utils.errors import Unsupported
from compat._utils.handle import set_attribute
from compat._utils.wrapping import has_foreign_forward, wrap_forward

_MOE = "nemo_automodel.components.moe"
_BIASES = {"gate_and_up_projs": "gate_up_proj_bias", "down_projs": "down_proj_bias"}  # by weight
_REMEDY = "Build it with BackendConfig(experts='torch_mm')"


def is_experts(module: nn.Module) -> bool:
    """Of any of Automodel's backends, which share no base class."""
    return isinstance(framework_of(module), Automodel) and any(
        cls.__name__.startswith("GroupedExperts") for cls in type(module).__mro__
    )


def convert(module: Any, backend: str, restore: ExitStack) -> str | None:
    """Put the module on the block, if that can do what it does. Returns why it is not fused."""
    if why := _obstacle(module):
        return f"it stays on Automodel's path: {why}"
    restore.callback(forget_unused_activation, module)
    if not isinstance(activation := _activation_of(module), Activation):
        return "it stays on Automodel's path: its activation is none that the kernels have"
    restore.callback(set_attribute(module, BACKEND, backend))
    restore.callback(wrap_forward(module, _converted, innermost=True))
    # Only its sizes count, so FSDP2's shards and the meta device stand for what will run.
    device = local_shard(module.down_projs).device
    device = (
        torch.device("cuda", 0) if device.type == "meta" and torch.cuda.is_available() else device
    )
    up, down = (
        Projection(torch.empty((), device=device).expand(getattr(module, name).shape))
        for name in _BIASES
    )
    dtype = module.down_projs.dtype
    return why_unfused(Experts(up, activation, down, True), dtype, requested_backend(backend))


class Automodel(Framework):
    def kind_of(self, layer: nn.Module) -> Kind | None:
        return "experts" if is_experts(layer) and not _obstacle(layer) else None

    def forward_of(self, layer: nn.Module) -> Forward | None:
        if not self.kind_of(layer):
            return None
        _activation_of(layer)  # recognize it now, since the first forward may be compiled
        return _forward

    def expert_weights(self, experts: Any) -> tuple[tuple[str, ...], bool]:
        return (tuple(_BIASES), True) if is_experts(experts) else super().expert_weights(experts)

    def obstacle(self, site: Site) -> str | None:
        if not is_experts(site.module):
            return None
        if why := _obstacle(site.module):
            return f"{why}. {_REMEDY}, and without Automodel's own adapters"
        return None

    def shards_adapters(self, site: Site) -> bool:
        """Under expert parallelism alone. FSDP2 would not gather what is added after it."""
        mesh = site.weights[0].device_mesh  # type: ignore[attr-defined]
        is_in_fsdp = getattr(site.module, "_is_fsdp_managed_module", False)
        return site.kind == "experts" and mesh.ndim == 1 and not is_in_fsdp

    def obstacle_in(self, parent: nn.Module, child: str) -> str | None:
        return (
            f"its checkpoints would leave the adapter out. {_REMEDY}"
            if is_experts(parent)
            else None
        )

    def file_warnings(self, model: nn.Module, is_loading: bool) -> Iterator[str]:
        if not is_loading and any(getattr(m, "bias_update_factor", 0) for m in model.modules()):
            yield ROUTER_BIAS.format("e_score_correction_bias", "gate_bias_update_factor")


def _obstacle(module: Any) -> str | None:
    known = (
        resolve(f"{_MOE}.experts.{name}") for name in ("GroupedExperts", "GroupedExpertsDeepEP")
    )
    if not any(type(module).forward is cls.forward for cls in known):
        return f"{type(module).__name__} has weights or a forward of its own"
    if module.use_mxfp8:
        return "it computes in MXFP8"
    return "something has replaced its forward" if has_foreign_forward(module) else None


def _converted(module: nn.Module, forward: Forward, /, *args: Any, **kwargs: Any) -> Tensor:
    """Adapters that came after `use_experts` wrap the `forward` that this one skips."""
    updates: Updates = {}
    if adapters := adapters_of(module):
        adapters.note_call(module)
        updates = adapters.updates(module)
    return _forward(module, forward, updates, *args, **kwargs)


def _forward(module: Any, _: Forward, updates: Updates, /, *args: Any, **kwargs: Any) -> Tensor:
    if hasattr(module, "_dispatch_tokens"):
        return _around_dispatcher(module, updates, *args, **kwargs)
    stand_in = _WithOurBlock(module, updates)
    out: Tensor = type(module).forward(stand_in, *args, **kwargs)
    if not stand_in.has_run:
        raise Unsupported(
            "This Automodel's GroupedExperts.forward does not call _forward_grouped_mm, which "
            "te-compat replaces. Upgrade te-compat, or use Automodel 0.7."
        )
    return out


class _WithOurBlock:
    """Stands for `GroupedExperts` in its own `forward`, which gathers tokens and sums outputs."""

    use_torch_mm = True

    def __init__(self, module: Any, updates: Updates) -> None:
        self._module, self._updates, self.has_run = module, updates, False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)

    def _forward_grouped_mm(
        self,
        x: Tensor,
        token_mask: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        gate_up: Tensor,
        down: Tensor,
        gate_up_bias: Tensor | None,
        down_bias: Tensor | None,
        num_local_experts: int,
        first_expert: int,
    ) -> Tensor:
        module, self.has_run = self._module, True
        experts = _experts(module, self._updates, (gate_up, gate_up_bias), (down, down_bias))
        local_ids = torch.where(token_mask[:, None], topk_ids - first_expert, -1)
        out = run_block(x, local_ids, topk_weights, experts, getattr(module, BACKEND, "auto"))
        if num_local_experts < module.n_routed_experts:
            out = out.to(torch.float32, copy=True)  # in which the ranks' outputs are summed
        return out[:, None] if module.config.apply_router_weight_after_down else out


def _around_dispatcher(
    module: Any, updates: Updates, x: Tensor, token_mask: Tensor, weights: Tensor, indices: Tensor
) -> Tensor:
    """`GroupedExpertsDeepEP.forward`, whose dispatcher gives rows that are sorted by expert."""
    rows, counts, probs = module._dispatch_tokens(x, token_mask, weights, indices)
    up, down = (
        (cast(_local(getattr(module, weight)), rows.dtype), _local(getattr(module, bias)))
        for weight, bias in _BIASES.items()
    )
    offs, backend = as_offsets("The experts", None, counts), getattr(module, BACKEND, "auto")
    out = run_sorted(rows, offs, probs, _experts(module, updates, up, down), backend)
    combined: Tensor = module.token_dispatcher.token_unpermutation(out)
    return combined


def _experts(module: Any, updates: Updates, *weights_and_biases: tuple[Tensor, Any]) -> Experts:
    projections = []
    for name, (weight, bias) in zip(_BIASES, weights_and_biases, strict=True):
        local = [
            update._replace(lora_a=_local(update.lora_a), lora_b=_local(update.lora_b))
            for update in updates.get(name, ())
        ]
        projections.append(Projection(weight, bias, *(as_one_lora(local, True) if local else ())))
    return Experts(projections[0], _activation_of(module), projections[1], is_transposed=True)


def _local(tensor: Any) -> Any:
    return tensor.to_local() if is_sharded(tensor) else tensor


def _activation_of(module: Any) -> Any:
    """An `Activation` that matches the module's, or else its own function."""
    is_dispatched = hasattr(module, "_dispatch_tokens")
    function = module.expert_activation if is_dispatched else module.expert_activation_grouped
    recognized, activation = getattr(module, ACTIVATION, (None, None))
    if not torch.compiler.is_compiling() and recognized is not function:
        config = module.config
        limits = [limit for limit in (config.activation_limit, config.swiglu_limit) if limit > 0]
        with torch.compiler.set_stance("force_eager"):  # or a sample would be compiled for the CPU
            activation = recognize(
                partial(_unweighted, function), limits, [config.activation_alpha]
            )
        vars(module)[ACTIVATION] = (function, activation)
    return partial(_unweighted, function) if activation is None else activation


def _unweighted(function: Any, preact: Tensor) -> Any:
    return function(preact, preact.new_ones(len(preact), 1, dtype=torch.float32))
