"""`TEGroupedMLP` on the expert block, with the adapters of its two layers folded in.

It gets rows that are sorted by expert, and keeps one `[N,K]` weight for each expert. Those are read
on every call, since Megatron's DDP moves them into its own buffers.
"""

import warnings
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from compat._backends.activations import Activation, recognize
from compat._backends.grouped_gemm.api import requested_backend
from compat._backends.grouped_gemm.arguments import as_offsets
from compat._backends.integrations.megatron.layers import gather_parameters, megatron_classes
from compat._backends.lora.adapter import adapters_of
from compat._backends.lora.forwards import as_one_lora
from compat._backends.lora.subclasses import Forward
from compat._backends.moe.block import run_sorted, why_unfused
from compat._backends.moe.operands import Accumulation, Experts, Projection
from compat._checkpoint.megatron import is_ddp_hook
from compat._te.objects import fp8_is_enabled
from compat._utils.handle import set_attribute
from compat._utils.wrapping import has_foreign_forward, set_wrapper

_CONVERSION, _FOR_LORA = "_compat_conversion", "_compat_conversion_for_lora"
_CLASSES = {"TEGroupedMLP", "GroupedMLP", "SequentialMLP"}
_LAYERS = {"up": "linear_fc1", "down": "linear_fc2"}
_QUICK_GELU_ALPHA = 1.702
# Of one expert's forward pass. Above it, Megatron's host time hides behind its GEMMs, and cuBLAS's
# are up to 4% faster than ours at the power limit. See `benchmarks/frameworks.py crossover`.
_MAX_FLOPS = 2**36
_FASTER = "at this many rows for each expert, its own GEMMs are faster"
# What only Megatron's own forward does: by the attribute of the module, or of its config.
_MODULE_OPTIONS = {
    "_with_fused_impl": "it runs on TE's op fuser",
    "_use_grouped_tensor": "it runs on TE's grouped tensors",
    "offload_expert_fc1": "it offloads activations",
    "offload_moe_act": "it offloads activations",
}
_CONFIG_OPTIONS = {
    "fp8": "it has an FP8 recipe",
    "fp4": "it has an FP4 recipe",
    "delay_wgrad_compute": "it delays its wgrads",
    "overlap_dispatch_backward_with_experts_wgrad": "it delays its wgrads",
    "cpu_offloading": "it offloads activations",
    "batch_invariant_mode": "it is in batch-invariant mode",
    "moe_single_grouped_weight": "it has one grouped weight",
    "moe_single_grouped_bias": "it has one grouped bias",
    "moe_virtual_expert_load_balance": "it has virtual experts",
}


@dataclass
class _Conversion:
    backend: str = "auto"
    name: str = ""
    unfused: dict[str, str] | None = None  # the handle's, which is kept current
    # What `_plan` found, and for which weights.
    key: object = None
    activation: Activation | None = None
    obstacle: str | None = None
    reason: str | None = None  # for running on the block, but unfused
    told: set[str] = field(default_factory=set)

    def note(self, obstacle: str | None, is_foreseen: bool) -> None:
        """Keep the handle current, and warn once of a change of path that it did not foresee."""
        if self.unfused is None:
            return
        why = f"it stays on Megatron's path: {obstacle}" if obstacle else self.reason
        if why:
            self.unfused[self.name] = why
        else:
            self.unfused.pop(self.name, None)
        if obstacle and obstacle not in self.told:
            self.told.add(obstacle)
            if not is_foreseen:
                warnings.warn(
                    f"use_experts leaves TEGroupedMLP to Megatron: {obstacle}.", stacklevel=1
                )


def is_experts(module: nn.Module) -> bool:
    return not _CLASSES.isdisjoint(megatron_classes(module))


def convert(
    module: Any, backend: str, name: str, unfused: dict[str, str], restore: ExitStack
) -> None:
    """Put the module on the block, and keep in `unfused[name]` why it does not run fused."""
    conversion = _Conversion(backend, name, unfused)
    if "TEGroupedMLP" not in megatron_classes(module):
        conversion.note("it is no TEGroupedMLP, which needs TE and moe_grouped_gemm=True", True)
        return
    _plan(module, conversion)
    conversion.note(conversion.obstacle or _obstacle_now(module), is_foreseen=True)
    restore.callback(_update_wrapper, module)
    restore.callback(set_attribute(module, _CONVERSION, conversion))
    _update_wrapper(module)


def follow_adapters(module: Any) -> None:
    """Run a `TEGroupedMLP` on the block for as long as either of its layers has adapters."""
    if any(adapters_of(getattr(module, name)) for name in _LAYERS.values()):
        vars(module).setdefault(_FOR_LORA, _Conversion())
    else:
        vars(module).pop(_FOR_LORA, None)
    _update_wrapper(module)


def _update_wrapper(module: nn.Module) -> None:
    is_wanted = _CONVERSION in vars(module) or _FOR_LORA in vars(module)
    set_wrapper(module, _forward, is_wanted, innermost=True)


def _forward(module: Any, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling():  # as TE keeps its own modules out of the graph
        return torch.compiler.disable(_forward)(module, forward, *args, **kwargs)
    conversion: _Conversion = vars(module).get(_CONVERSION) or vars(module)[_FOR_LORA]
    _plan(module, conversion)
    obstacle = conversion.obstacle or _obstacle_now(module)
    if not obstacle and (len(args) != 3 or any(value is not None for value in kwargs.values())):
        obstacle = "it was given more than its three positional arguments"
    if not obstacle and _is_slower(module, args[0], conversion.backend):
        obstacle = _FASTER
    conversion.note(obstacle, is_foreseen=obstacle is _FASTER)
    if obstacle or conversion.activation is None:
        return forward(*args, **kwargs)

    x, counts, probs = args
    if module.config.moe_apply_probs_on_input:
        x, probs = (x * probs[:, None]).to(x.dtype), None
    up, down = _projection(module.linear_fc1), _projection(module.linear_fc2)
    accumulator = partial(_accumulation, module, {"up": up.weight, "down": down.weight})
    experts = Experts(up, conversion.activation, down, accumulator=accumulator)
    offs = as_offsets("TEGroupedMLP", None, counts)
    return run_sorted(x, offs, probs, experts, conversion.backend), None


def _projection(layer: Any) -> Projection:
    """What a call of the layer would use, after the hooks that the call would run."""
    gather_parameters([layer])
    layer.is_first_microbatch = False  # or a later call of TE's would overwrite `main_grad`
    lora: tuple[Any, ...] = ()
    if adapters := adapters_of(layer):
        gather_parameters(adapters.holders())
        adapters.note_call(layer)
        if updates := adapters.updates(layer):
            lora = as_one_lora(updates[""], is_transposed=False)
    bias = torch.stack(_of_each_expert(layer, "bias")) if layer.use_bias else None
    return Projection(_of_each_expert(layer, "weight"), bias, *lora)


def _of_each_expert(layer: Any, name: str) -> tuple[Any, ...]:
    parameters = layer._parameters
    return tuple([parameters[f"{name}{expert}"] for expert in range(layer.num_gemms)])


def _accumulation(module: Any, by_name: dict[str, Any], name: str) -> Accumulation | None:
    """Gradient accumulation fusion, by TE's protocol.

    DDP's hook, which starts the reduction, runs only if autograd gets a gradient. So each weight
    gets a placeholder, and a flag that tells the hook to drop it.
    """
    weights, is_fused = by_name[name], getattr(module, _LAYERS[name]).fuse_wgrad_accumulation
    main_grads: tuple[Any, ...] = tuple([getattr(w, "main_grad", None) for w in weights])
    if not is_fused or any(main_grad is None for main_grad in main_grads):
        return None
    if not hasattr(weights[0], "grad_added_to_main_grad"):
        return Accumulation(main_grads, [None] * len(weights))
    is_added = any(getattr(weight, "zero_out_wgrad", False) for weight in weights)
    placeholder = (torch.zeros_like if is_added else torch.empty_like)(weights[0])
    for weight in weights:
        weight.grad_added_to_main_grad = True
    return Accumulation(main_grads, [placeholder.detach() for _ in weights])


def _plan(module: Any, conversion: _Conversion) -> None:
    """Decide how the module runs. That holds until its weights are moved, cast or wrapped."""
    weight = next(module.linear_fc1.parameters())
    key = (type(weight), weight.device, weight.dtype, hasattr(weight, "__fsdp_param__"))
    if key == conversion.key:
        return
    conversion.key, conversion.reason = key, None
    conversion.obstacle = _obstacle(module)
    if conversion.obstacle:
        return
    conversion.activation = _activation_of(module, weight.device)
    if conversion.activation is None:
        conversion.obstacle = "its activation is none that the kernels have"
        return
    up, down = (Projection(_of_each_expert(getattr(module, n), "weight")) for n in _LAYERS.values())
    backend = requested_backend(conversion.backend)
    why = why_unfused(Experts(up, conversion.activation, down), weight.dtype, backend)
    if weight.is_cuda and backend == "auto":  # unfused, we have nothing to gain
        conversion.obstacle = why
    else:
        conversion.reason = why


def _obstacle(module: Any) -> str | None:
    config, layers = module.config, [getattr(module, name) for name in _LAYERS.values()]
    for owner, options in ((module, _MODULE_OPTIONS), (config, _CONFIG_OPTIONS)):
        if why := next((why for name, why in options.items() if getattr(owner, name, None)), None):
            return why
    if config.moe_pad_expert_input_to_capacity and config.cuda_graph_impl != "none":
        return "a CUDA graph captures it, with counts that are on the CPU"
    for part, name in ((module, "TEGroupedMLP"), *((layer, "TEGroupedLinear") for layer in layers)):
        stock = megatron_classes(part).get(name)
        if not stock or type(part).forward is not stock.forward or has_foreign_forward(part):
            return f"{type(part).__name__} has a forward of its own"
    if any(getattr(layer, "te_quant_params", None) for layer in layers):
        return "it has a quantization recipe of its own"
    for weight in (weight for layer in layers for weight in layer.parameters(recurse=False)):
        is_sharded = hasattr(weight, "__fsdp_param__") or getattr(weight, "gtp_remat_size", 1) > 1
        if is_sharded or type(weight) is not nn.Parameter:
            return "its weights are quantized, or sharded by FSDP or GTP"
    return None


def _obstacle_now(module: Any) -> str | None:
    """What can change from call to call."""
    if fp8_is_enabled():
        return "it runs under TE's autocast"
    for name in _LAYERS.values():
        layer = module._modules[name]
        has_hooks = layer._forward_hooks or layer._backward_hooks or layer._backward_pre_hooks
        if has_hooks or not all(map(is_ddp_hook, layer._forward_pre_hooks.values())):
            return f"{name} has hooks, which need its input or output"
        active = adapters.active_adapters() if (adapters := adapters_of(layer)) else ()
        if layer.training and any(adapter.settings.dropout for adapter in active):
            return "its adapters have dropout"
    return None


def _is_slower(module: Any, x: Tensor, backend: str) -> bool:
    """Only in full training. Megatron's path would run any adapters as GEMMs of their own."""
    up, down = module.linear_fc1.weight0, module.linear_fc2.weight0
    is_large = 2 * len(x) * (up.numel() + down.numel()) > _MAX_FLOPS * module.num_local_experts
    is_full = up.requires_grad and _FOR_LORA not in vars(module)
    return is_large and is_full and x.is_cuda and requested_backend(backend) == "auto"


def _activation_of(module: Any, device: torch.device) -> Activation | None:
    """Recognize it by running Megatron's forward without its GEMMs.

    The config alone cannot tell, since each release's fused activations ignore other options.
    """
    stand_in = object.__new__(type(module))
    vars(stand_in).update(vars(module), activation_recompute=False)
    vars(stand_in).update(dict.fromkeys(_LAYERS.values(), _NoGemm()))
    # Only TE's own activations need the GPU.
    device = device if module.config.use_te_activation_func else torch.device("cpu")

    def activate(preact: Tensor) -> Tensor:
        x, counts = preact.to(device), torch.tensor([len(preact)], device="cpu")
        hidden: Tensor = type(module).forward(stand_in, x, counts, x.new_ones(len(x)))[0]
        return hidden.cpu()

    if module.config.use_te_activation_func and device.type != "cuda":
        return None
    limit = module.config.activation_func_clamp_value
    with torch.compiler.set_stance("force_eager"):  # or a sample would be compiled for the CPU
        return recognize(activate, [limit] if limit else [], [_QUICK_GELU_ALPHA])


class _NoGemm(nn.Module):
    def forward(self, x: Tensor, _counts: object) -> tuple[Tensor, None]:
        return x, None
