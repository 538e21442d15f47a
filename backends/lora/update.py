"""A dense adapter's update in two steps: `shrink` before the base GEMM, and `expand` after it.

shrink    x [..., K]  @ lora_a [R, K].T -> xa [..., R]
expand    xa [..., R] @ lora_b [N, R].T, times `scaling`, added to out [..., N]
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from compat._backends.lora import gemm, one_node, tensor_parallel
from compat._backends.lora.gemm import as_rows
from compat._backends.moe.operands import cast
from compat._backends.split_k import safe_ranges
from compat._hf.casting import cast_input
from compat._registry.signatures import adapt
from compat._te.weights import high_precision
from compat._utils.errors import InvalidValue, Unsupported


class Update(NamedTuple):
    """One active adapter of one weight, as it stands for this call."""

    owner: nn.Module  # the module whose input-casting switch applies
    lora_a: Tensor
    lora_b: Tensor
    scaling: float
    dropout: float = 0.0  # zero outside training
    split: tensor_parallel.Split | None = None
    te_a: nn.Module | None = None  # with adapters="te", the `te.Linear` that holds lora_a
    te_b: nn.Module | None = None


Updates = Mapping[str, Sequence[Update]]  # by part; "" for a layer with one weight


class Pending(NamedTuple):
    """An update between `shrink` and `expand`."""

    update: Update
    operand: Tensor  # `xa`, or the adapter's input if deferred
    in_place: bool
    is_deferred: bool = False  # whether both steps are left to `one_node`


def shrink(
    x: Tensor, updates: Sequence[Update], *, owns_output: bool, feeds_base: bool
) -> tuple[Tensor, list[Pending]]:
    """Compute each update's `xa`. Returns the input for the base layer, and what `expand` needs.

    `owns_output`: nothing else refers to the base's output. `feeds_base`: the base is yet to run.
    """
    pending = []
    for update in updates:
        lora_a, lora_b, is_on_torch = update.lora_a, update.lora_b, update.te_a is None
        dtype = shrink_dtype(x, lora_a) if is_on_torch else lora_a.dtype
        inp = _cast_input(x, update, dtype)
        in_place = owns_output and gemm.can_fuse(inp, lora_a, lora_b)
        can_defer = in_place and is_on_torch and not update.split and inp.dtype == dtype
        if can_defer and one_node.is_small(inp, lora_a, lora_b):
            inp = F.dropout(inp, update.dropout) if update.dropout else inp
            pending.append(Pending(update, inp, in_place, is_deferred=True))
            continue
        inp, lora_a = shrink_operands(inp, update)
        if update.te_a is not None:
            xa = _call_without_fp8(update.te_a, inp)
        elif in_place and feeds_base and inp is x and x.requires_grad and x.dtype == lora_a.dtype:
            x, xa = gemm.fused_shrink(x, lora_a)
        else:
            xa = gemm.linear(inp, lora_a)
        if update.split:
            xa = tensor_parallel.sync_xa(update.split, xa, bool(update.dropout))
        pending.append(Pending(update, xa, in_place))
    return x, pending


def expand(out: Any, pending: Sequence[Pending]) -> Any:
    """Add each update to the base layer's output."""
    for update, xa, in_place, is_deferred in pending:
        split, lora_b = update.split, update.lora_b
        if split:
            lora_b = tensor_parallel.sync_lora_b(split, lora_b)
        if not isinstance(out, Tensor) or out.shape != (*xa.shape[:-1], lora_b.shape[0]):
            raise Unsupported(
                f"{type(update.owner).__name__}.forward does not return its GEMM's output first, "
                "so LoRA cannot be added to it. Call remove_lora, and leave this layer out of the "
                "targets."
            )
        in_place = in_place and type(out) is Tensor and out.is_contiguous()
        out = out if in_place else high_precision(out)
        if is_deferred:
            if in_place and out.dtype == xa.dtype:
                out = one_node.apply(xa, update.lora_a, lora_b, update.scaling, out)
                continue
            xa = gemm.linear(xa, cast(update.lora_a, xa.dtype))
        dtype = expand_dtype(xa, out)
        if update.te_b is not None:
            delta = _call_without_fp8(update.te_b, xa)
            out = torch.add(out, delta, alpha=update.scaling).to(out.dtype)
        elif in_place and dtype == out.dtype:
            out = gemm.fused_expand(out, cast(xa, dtype), cast(lora_b, dtype), update.scaling)
        else:
            operands = (as_rows(cast(xa, dtype)), cast(lora_b, dtype), as_rows(cast(out, dtype)))
            out = gemm.linear(*operands, update.scaling).to(out.dtype).view(out.shape)
    return out


def _cast_input(x: Tensor, update: Update, dtype: torch.dtype) -> Tensor:
    if update.lora_a.is_meta and not x.is_meta:  # torch would multiply by it without an error
        raise InvalidValue(
            "An adapter is still on the meta device. Call to_empty on the model, or on its "
            "lora_A and lora_B modules, which initializes it."
        )
    if type(x) is Tensor and x.dtype == dtype:
        return x
    return cast_input(update.owner, high_precision(x), dtype)


def shrink_operands(x: Tensor, update: Update) -> tuple[Tensor, Tensor]:
    """`x` and `lora_a` after casting, tensor-parallel synchronization and dropout."""
    dtype = shrink_dtype(x, update.lora_a) if update.te_a is None else update.lora_a.dtype
    x, lora_a = _cast_input(x, update, dtype), cast(update.lora_a, dtype)
    if update.split:
        x, lora_a = tensor_parallel.sync_operands(update.split, x, lora_a, bool(update.dropout))
    return F.dropout(x, update.dropout) if update.dropout else x, lora_a


def shrink_dtype(x: Tensor, lora_a: Tensor) -> torch.dtype:
    """The dtype of the lora_a GEMM: autocast's, or else lora_a's own."""
    device = "cuda" if x.is_cuda else x.device.type
    if device != "meta" and torch.is_autocast_enabled(device) and lora_a.dtype != torch.float64:
        return torch.get_autocast_dtype(device)
    return lora_a.dtype


def expand_dtype(xa: Tensor, out: Tensor) -> torch.dtype:
    """The dtype of the lora_b GEMM: the output's, except FP16, in which its wgrad can overflow."""
    return xa.dtype if out.dtype == torch.float16 else out.dtype


def _call_without_fp8(linear: nn.Module, x: Tensor) -> Any:
    with adapt("autocast")(enabled=False):  # FP8 would refuse most ranks
        if len(ranges := safe_ranges(x.numel() // x.shape[-1])) == 1:
            return linear(x)
        return torch.cat([linear(as_rows(x)[rows]) for rows in ranges]).view(*x.shape[:-1], -1)
