"""The update `scale * B(A(x))`, in two steps: one before the base product, and one after it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from compat._backends.lora import gemm, tensor_parallel
from compat._backends.lora.gemm import as_rows
from compat._backends.moe.operands import cast
from compat._backends.split_k import safe_ranges
from compat._hf.casting import cast_input
from compat._registry.signatures import adapt
from compat._te.weights import high_precision
from compat._utils.errors import InvalidValue, Unsupported

# An update, its `x @ A.T`, and whether it may be added in place.
Projection = tuple["Update", Tensor, bool]


class Update(NamedTuple):
    """One active adapter of one weight, as it stands for this call."""

    owner: nn.Module  # whose switch for input casting applies
    a: Tensor
    b: Tensor
    scale: float
    dropout: float = 0.0  # zero outside training
    split: tensor_parallel.Split | None = None
    on_te: tuple[nn.Module, nn.Module] | None = None  # A and B as `te.Linear`


def operands(x: Tensor, update: Update) -> tuple[Tensor, Tensor]:
    """x and A as they are multiplied."""
    a = update.a
    if not x.is_meta:
        if a.is_meta:  # torch would multiply by it without a word
            raise InvalidValue(
                "An adapter is still on the meta device. Call to_empty on the model, or on its "
                "lora_A and lora_B modules, which starts it."
            )
        device = "cuda" if x.is_cuda else x.device.type
        if torch.is_autocast_enabled(device) and not update.on_te and a.dtype != torch.float64:
            a = cast(a, torch.get_autocast_dtype(device))
    if type(x) is not Tensor or x.dtype != a.dtype:
        x = cast_input(update.owner, high_precision(x), a.dtype)
    if update.split:
        x, a = tensor_parallel.exchanged_operands(update.split, x, a, bool(update.dropout))
    return F.dropout(x, update.dropout) if update.dropout else x, a


def projected(
    x: Tensor, updates: Sequence[Update], owns_output: bool, feeds_base: bool
) -> tuple[Tensor, list[Projection]]:
    """What a base that is yet to run must get as its input, and what `added` needs.

    `owns_output` says that nothing else holds the base's results.
    """
    projections = []
    for update in updates:
        source, a = operands(x, update)
        is_in_place = owns_output and gemm.is_possible(source, a, update.b)
        if update.on_te:
            low = _outside_fp8(update.on_te[0], source)
        elif is_in_place and feeds_base and source is x and x.requires_grad and x.dtype == a.dtype:
            x, low = gemm.project(x, a)
        else:
            low = gemm.linear(source, a)
        if update.split:
            low = tensor_parallel.exchanged_product(update.split, low, bool(update.dropout))
        projections.append((update, low, is_in_place))
    return x, projections


def added(out: Any, projections: Sequence[Projection]) -> Tensor:
    for update, low, is_in_place in projections:
        b = tensor_parallel.exchanged_b(update.split, update.b) if update.split else update.b
        if not isinstance(out, Tensor) or out.shape != (*low.shape[:-1], b.shape[0]):
            raise Unsupported(
                f"{type(update.owner).__name__}.forward does not return its linear product first, "
                "so LoRA cannot be added to it. Call remove_lora, and leave this layer out of the "
                "targets."
            )
        is_in_place = is_in_place and type(out) is Tensor and out.is_contiguous()
        out = out if is_in_place else high_precision(out)
        dtype = product_dtype(low, out)
        if update.on_te:
            wide = _outside_fp8(update.on_te[1], low)
            out = torch.add(out, wide, alpha=update.scale).to(out.dtype)
        elif is_in_place and dtype == out.dtype:
            out = gemm.add(out, cast(low, dtype), cast(b, dtype), update.scale)
        else:
            rows = (as_rows(cast(low, dtype)), cast(b, dtype), as_rows(cast(out, dtype)))
            out = gemm.linear(*rows, update.scale).to(out.dtype).view(out.shape)
    total: Tensor = out
    return total


def product_dtype(low: Tensor, out: Tensor) -> torch.dtype:
    """Of the product with B: the output's, unless B's gradient could overflow in that."""
    return low.dtype if out.dtype == torch.float16 else out.dtype


def _outside_fp8(linear: nn.Module, x: Tensor) -> Tensor:
    with adapt("autocast")(enabled=False):  # FP8 would refuse most ranks
        if len(ranges := safe_ranges(x.numel() // x.shape[-1])) == 1:
            product: Tensor = linear(x)
            return product
        return torch.cat([linear(as_rows(x)[rows]) for rows in ranges]).view(*x.shape[:-1], -1)
