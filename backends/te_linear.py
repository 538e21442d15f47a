"""`use_te`: every `nn.Linear` becomes a `te.Linear`, in place."""

import math
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from compat._backends.split_k import LARGEST_BLOCK_K, is_at_risk
from compat._environment.gpus import current_gpu
from compat._registry.kernel_support import te_drops_split_k_tail, te_overrides_fp32_precision
from compat._registry.precision import SIZE_RULES
from compat._registry.signatures import adapt
from compat._registry.symbols import resolve
from compat._te.objects import fp8_is_enabled
from compat._utils.distributed import is_sharded
from compat._utils.errors import InvalidValue, Unsupported
from compat._utils.handle import Handle
from compat._utils.modules import base_modules, name_list, named_by
from compat._utils.wrapping import has_foreign_forward

_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
_UNPADDED_SHAPE = "_compat_unpadded_shape"


def use_te(model: nn.Module, *, exclude: str | Iterable[str] = ()) -> "Conversion":
    """Turn the model's `nn.Linear` layers into `te.Linear`, except those named in `exclude`.

    Each layer stays the same object, with the same parameters, hooks and adapters, so ties and
    optimizers remain valid. A layer that cannot be converted is left as it is, with a warning.
    """
    modules = base_modules(model)
    resolve("Linear")
    roots = _named_by_any(name_list(exclude, "exclude"), modules)
    excluded = {module for root in roots for module in modules[root].modules()}
    linears = {
        name: module
        for name, module in modules.items()
        if isinstance(module, nn.Linear) and module not in excluded
    }
    if not linears:
        raise InvalidValue(
            "use_te finds no nn.Linear to convert: each is excluded or converted, or there is none."
        )
    skipped = {name: why for name, layer in linears.items() if (why := _obstacle(layer))}
    if skipped:
        listing = "; ".join(f"{name!r} {why}" for name, why in list(skipped.items())[:3])
        if len(skipped) == len(linears):
            raise Unsupported(f"use_te can convert none of {len(linears)} layers: {listing}.")
        warnings.warn(
            f"use_te leaves {len(skipped)} of {len(linears)} layers on torch: {listing}. "
            "The result's `skipped` lists all; name them in `exclude` to silence this.",
            stacklevel=2,
        )
    return Conversion({n: layer for n, layer in linears.items() if n not in skipped}, skipped)


class Conversion(Handle):
    """`converted` names the layers that now run on TE; `skipped` says why each other does not."""

    def __init__(self, layers: Mapping[str, nn.Linear], skipped: Mapping[str, str]) -> None:
        self.converted = tuple(layers)
        self.skipped = skipped
        # All that can fail happens before the first layer changes.
        self._added = {layer: _te_attributes(layer) for layer in layers.values()}
        self._hooks: list[RemovableHandle] = []
        for layer, attributes in self._added.items():
            vars(layer).update(attributes)
            layer.__class__ = resolve("Linear")
            self._hooks += _keep_every_token(layer)
            if layer.weight.dtype == torch.float32:
                self._hooks.append(layer.register_forward_pre_hook(_warn_of_tf32))
        super().__init__(self._restore)

    def _restore(self) -> None:
        if any(type(layer) is not resolve("Linear") for layer in self._added):
            raise Unsupported(
                "use_te cannot be undone: something, such as fully_shard, has changed a layer's "
                "class since. Build the model again instead."
            )
        for hook in self._hooks:
            hook.remove()
        for layer, attributes in self._added.items():
            layer.__class__ = nn.Linear
            for name in attributes:
                vars(layer).pop(name, None)


def new_te_linear(
    in_features: int, out_features: int, *, bias: bool, dtype: torch.dtype, device: torch.device
) -> nn.Module:
    """A `te.Linear` with high-precision weights, even inside `quantized_model_init`."""
    with adapt("quantized_model_init")(enabled=False):
        layer: nn.Module = resolve("Linear")(
            in_features,
            out_features,
            bias=bias,
            params_dtype=dtype,
            device="meta" if device.type == "meta" else device,  # TE compares with the string
        )
    _keep_every_token(layer)
    return layer


def device_obstacle(weight: torch.Tensor) -> str | None:
    if not (weight.is_cuda or (weight.is_meta and torch.cuda.is_available())):
        return f"is on {weight.device}, and TE needs a GPU: move the model first"
    return None if weight.dtype in _DTYPES else f"is {weight.dtype}, which TE does not multiply"


def _named_by_any(endings: list[str], modules: Mapping[str, nn.Module]) -> set[str]:
    """The names that have any of these endings, in one pass. An unused ending is an error."""
    by_ending: dict[str, list[str]] = {ending: [] for ending in endings}
    for name in modules:
        parts = name.split(".")
        for start in range(len(parts)):
            by_ending.get(".".join(parts[start:]), []).append(name)
    return {name for end, found in by_ending.items() for name in found or named_by(end, modules)}


def _keep_every_token(layer: nn.Module) -> list[RemovableHandle]:
    """Where TE's cuBLAS could drop tokens from the layer's wgrad, add hooks that pad its input."""
    if not te_drops_split_k_tail(current_gpu()):
        return []
    return [
        layer.register_forward_pre_hook(_pad_tokens),
        layer.register_forward_hook(_unpad_tokens, prepend=True),
    ]


def _pad_tokens(layer: Any, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
    vars(layer).pop(_UNPADDED_SHAPE, None)  # left by a forward pass that raised
    # In training even without grad, since a checkpointed layer must get the same rows twice.
    trains = layer.weight.requires_grad and (layer.training or torch.is_grad_enabled())
    if not (trains and args and type(args[0]) is Tensor):
        return None
    x, tokens = args[0], math.prod(args[0].shape[:-1])
    if not is_at_risk(tokens):
        return None
    vars(layer)[_UNPADDED_SHAPE] = x.shape[:-1]
    return F.pad(x.reshape(tokens, -1), (0, 0, 0, -tokens % LARGEST_BLOCK_K)), *args[1:]


def _unpad_tokens(layer: nn.Module, _args: Any, out: Tensor) -> Tensor | None:
    shape = vars(layer).pop(_UNPADDED_SHAPE, None)
    return None if shape is None else out[: math.prod(shape)].view(*shape, -1)


def _warn_of_tf32(layer: Any, _args: Any) -> None:
    if torch.compiler.is_compiling() or layer.weight.dtype != torch.float32:
        return
    if (
        not (torch.is_autocast_enabled("cuda") or fp8_is_enabled())
        and te_overrides_fp32_precision()
    ):
        warnings.warn(
            "Transformer Engine rounds FP32 operands to TF32, although torch is set to full "
            "precision. Name the layers that need it in use_te's `exclude`, or allow TF32 with "
            "torch.set_float32_matmul_precision('high').",
            stacklevel=1,
        )


def _obstacle(layer: nn.Linear) -> str | None:
    if type(layer) is not nn.Linear or has_foreign_forward(layer):
        return f"is a {type(layer).__name__} with behavior of its own, which would be lost"
    if is_sharded(layer.weight):
        return "is sharded already: call use_te first"
    multiple = SIZE_RULES["fp8"].multiple
    if layer.in_features % multiple or layer.out_features % multiple:
        return (
            f"is {layer.out_features} x {layer.in_features}, and TE would raise under FP8, "
            f"which needs multiples of {multiple}"
        )
    return device_obstacle(layer.weight)


def _te_attributes(layer: nn.Linear) -> dict[str, Any]:
    """What TE's constructor would have set, beyond what the layer has."""
    template = new_te_linear(
        layer.in_features,
        layer.out_features,
        bias=layer.bias is not None,
        dtype=layer.weight.dtype,
        device=torch.device("meta"),
    )
    # TE marks no bias with an empty tensor that it never reads; model code expects None.
    kept = {*vars(layer), "bias"}
    return {name: value for name, value in vars(template).items() if name not in kept}
