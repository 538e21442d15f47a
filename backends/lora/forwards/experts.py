"""Modules that hold a weight for each expert: `te.GroupedLinear`, and transformers' experts."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from compat._backends.experts.modules import run_module
from compat._backends.experts.operands import cast, with_padded_rank
from compat._backends.grouped_gemm.api import grouped_mm
from compat._backends.lora.arithmetic import Update, operands, product_dtype
from compat._backends.lora.forwards.subclasses import Forward, Updates, around_te
from compat._errors import Unsupported

# With these, the result goes elsewhere or it and the input have other rows than `m_splits` says.
_REFUSED_KEYWORDS = ("out", "dgrad_out", "unpad_output", "actual_m_splits", "permute_free_metadata")


@around_te("GroupedLinear")
def grouped_linear(
    _: nn.Module,
    forward: Forward,
    updates: Updates,
    /,
    inp: Tensor,
    m_splits: Any,
    *args: Any,
    **kw: Any,
) -> Any:
    for keyword in _REFUSED_KEYWORDS:
        if kw.get(keyword) is not None and kw[keyword] is not False:
            raise Unsupported(f"An adapted GroupedLinear does not take `{keyword}`. Leave it out.")
    output = forward(inp, m_splits, *args, **kw)
    out = output[0] if isinstance(output, tuple) else output
    offs = torch.as_tensor(m_splits).cumsum(0, dtype=torch.int32).to(inp.device, non_blocking=True)
    for update in updates[""]:
        x, a = operands(inp, update)
        a, b = with_padded_rank(a, update.b)
        low = grouped_mm(x.flatten(0, -2), a.mT, offs) * update.scale
        dtype = product_dtype(low, out)
        wide = grouped_mm(cast(low, dtype), cast(b, dtype).mT, offs)
        out = cast(out + wide.view(out.shape), out.dtype)
    return (out, *output[1:]) if isinstance(output, tuple) else out


def transformers_experts(layer: Any, _: Forward, updates: Updates, /, *args: Any, **kw: Any) -> Any:
    """The module's own forward has no place for the update, whichever implementation it picks."""
    joined = {part: _as_one(each, layer.is_transposed) for part, each in updates.items()}
    return run_module(layer, *args, **kw, updates=joined)


def _as_one(updates: Sequence[Update], is_transposed: bool) -> tuple[Tensor, Tensor, float]:
    if len(updates) == 1:
        return updates[0].a, updates[0].b, updates[0].scale
    a = torch.cat([each.a for each in updates], 2 if is_transposed else 1)
    return a, torch.cat([each.b * each.scale for each in updates], 1 if is_transposed else 2), 1.0
