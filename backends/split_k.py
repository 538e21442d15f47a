"""GEMMs that sum over tokens, cut so that cuBLAS's split-K fault cannot drop any.

A faulty cuBLAS gives each of `s` splits a whole number of K blocks, and leaves out the partial
block at the end if that has fewer than `s` terms. A K of whole blocks is safe, so a sum at risk
runs as a body of whole blocks and a short tail that is added to it.
"""

import torch
from torch import Tensor

from compat._registry.kernel_support import torch_drops_split_k_tail
from compat._registry.precision import gpu_at
from compat._utils.compiling import constant_when_compiled

# A K block is 128 bytes: 128 terms in FP8, 64 in 16 bits and 32 in TF32.
LARGEST_BLOCK_K = 128
_SMALLEST_BLOCK_K = 32
_SHORTEST_SPLIT = 256  # the shortest that was seen to lose terms had 960
SHORTEST_AT_RISK = 2 * _SHORTEST_SPLIT


def is_at_risk(tokens: int) -> bool:
    """Whether a sum this long could get more splits than its partial block has terms."""
    fewest_terms = tokens % _SMALLEST_BLOCK_K or _SMALLEST_BLOCK_K
    return tokens % LARGEST_BLOCK_K != 0 and tokens // _SHORTEST_SPLIT > fewest_terms


def safe_ranges(tokens: int) -> list[slice]:
    """The runs of rows that a faulty cuBLAS sums correctly: all at once, or a body and a tail."""
    if torch.compiler.is_compiling():
        from torch.fx.experimental.symbolic_shapes import statically_known_true

        if tokens < SHORTEST_AT_RISK or statically_known_true(tokens % LARGEST_BLOCK_K == 0):
            return [slice(0, tokens)]
        # Always cut, and leave the tail two rows or more, so that one graph serves every count.
        body = (tokens - 2) // LARGEST_BLOCK_K * LARGEST_BLOCK_K
    elif is_at_risk(tokens):
        body = tokens - tokens % LARGEST_BLOCK_K
    else:
        return [slice(0, tokens)]
    return [slice(0, body), slice(body, tokens)]


def token_ranges(tokens: int, device: torch.device) -> list[slice]:
    """The runs of rows that one of torch's GEMMs on this device may sum over at once."""
    return safe_ranges(tokens) if _drops_tail(device) else [slice(0, tokens)]


def wgrad(a: Tensor, b: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`a.T @ b` for `[tokens, m]` and `[tokens, n]`, with every token in the sum."""
    ranges = token_ranges(a.shape[0], a.device)
    if len(ranges) == 1:
        return torch.mm(a.T, b, out=out)
    body, tail = ranges
    return torch.addmm(torch.mm(a[body].T, b[body], out=out), a[tail].T, b[tail], out=out)


@constant_when_compiled
def _drops_tail(device: torch.device) -> bool:
    return torch_drops_split_k_tail(gpu_at(device))
