"""The activation's gradient, in one pass after the down projection's dgrad.

As that GEMM's epilogue it was slower: Triton cannot overlap an epilogue with the next tile's MMAs,
and one program on an SM keeps too few of these loads in flight.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from compat._backends.activations import Activation
from compat._backends.kernels.activations import activate, as_constants, glu
from compat._backends.kernels.configs import ACTIVATION_GRAD
from compat._backends.kernels.launch import Launch
from compat._backends.kernels.loaders import (
    load_row_factors,
    load_rows,
    open_rows,
    row_offsets,
    store_rows,
)


class ActivationGrad:
    """The gradients of `activation(preact) * probs`, which has N columns, for rows in a group."""

    def __init__(self, device: torch.device, groups: int, n: int, activation: Activation) -> None:
        constants = {"E": groups, "N": n, **as_constants(activation)}
        self._launch = Launch(_activation_grad_kernel, ACTIVATION_GRAD, device, None, **constants)
        self.splits = triton.cdiv(n, ACTIVATION_GRAD.block_n)

    def __call__(
        self,
        grad: Tensor,  # [M,N]
        offs: Tensor,  # [E]
        probs: Tensor | None,  # [M]
        preact: Tensor,  # [M,N], or [M,2N] if the activation is gated
        dpreact: Tensor,  # like `preact`, and may be `preact` itself
        dprobs: Tensor | None,  # [splits,M] in FP32: partial sums
        out: Tensor | None,  # [M,N]: gets the forward pass's result again, and may be `grad`
    ) -> None:
        self._launch(grad, offs, probs, preact, dpreact, dprobs, out, grad.shape[0])


@triton.jit(do_not_specialize=["M", "E"], do_not_specialize_on_alignment=["offs_ptr", "probs_ptr"])
def _activation_grad_kernel(
    grad_ptr: tl.tensor,
    offs_ptr: tl.tensor,
    probs_ptr: tl.tensor,
    preact_ptr: tl.tensor,
    dpreact_ptr: tl.tensor,
    dprobs_ptr: tl.tensor,
    out_ptr: tl.tensor,
    M: tl.int32,
    E: tl.int32,
    N: tl.int32,
    ACT: tl.constexpr,
    PAIRING: tl.constexpr,
    LIMIT: tl.constexpr,
    ALPHA: tl.constexpr,
    OFFSET: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    used = tl.minimum(tl.maximum(tl.load(offs_ptr + E - 1), 0), M).to(tl.int32)
    tiles_n, width = tl.cdiv(N, BLOCK_N), N if PAIRING == "none" else 2 * N
    tiles = tl.cdiv(used, BLOCK_M) * tiles_n
    for step in range(tl.program_id(0), tiles, tl.num_programs(0)):
        tile = tiles - 1 - step  # from the last rows, which the dgrad has left in L2
        rows, off_n = (0, used, tile // tiles_n * BLOCK_M), tile % tiles_n * BLOCK_N
        preact = open_rows(preact_ptr, None, rows, width, BLOCK_M)
        dpreact = open_rows(dpreact_ptr, None, rows, width, BLOCK_M)
        probs = load_row_factors(probs_ptr, rows, BLOCK_M)
        grad = load_rows(open_rows(grad_ptr, None, rows, N, BLOCK_M), off_n, N, BLOCK_N)
        dact = grad.to(tl.float32) * probs
        if PAIRING == "none":
            y = load_rows(preact, off_n, N, BLOCK_N).to(tl.float32)
            act, dy = activate(y, (ACT, PAIRING, LIMIT, ALPHA, OFFSET))
            store_rows(dpreact, dact * dy, off_n, N)
        else:
            if PAIRING == "halves":
                gate = load_rows(preact, off_n, N, BLOCK_N, 0).to(tl.float32)
                up = load_rows(preact, off_n, N, BLOCK_N, 1).to(tl.float32)
            else:
                pairs = load_rows(preact, 2 * off_n, width, 2 * BLOCK_N).to(tl.float32)
                gate, up = tl.split(pairs.reshape(BLOCK_M, BLOCK_N, 2))
            act, dgate, dup = glu(gate, up, (ACT, PAIRING, LIMIT, ALPHA, OFFSET))
            if PAIRING == "halves":
                store_rows(dpreact, dact * dgate, off_n, N, 0)
                store_rows(dpreact, dact * dup, off_n, N, 1)
            else:
                pairs = tl.join(dact * dgate, dact * dup).reshape(BLOCK_M, 2 * BLOCK_N)
                store_rows(dpreact, pairs, 2 * off_n, width)
        if out_ptr is not None:
            store_rows(open_rows(out_ptr, None, rows, N, BLOCK_M), act * probs, off_n, N)
        if dprobs_ptr is not None:
            offs_m, mask_m = row_offsets(rows, BLOCK_M)
            partial_ptrs = dprobs_ptr + (tile % tiles_n).to(tl.int64) * M + offs_m
            tl.store(partial_ptrs, tl.sum(grad * act, 1), mask_m)
