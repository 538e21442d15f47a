"""The activation and its gradient as kernels of their own."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from compat._backends.activations import Activation
from compat._backends.kernels.configs import ACT_BACKWARD, ACT_FORWARD
from compat._backends.kernels.epilogues import activate, glu
from compat._backends.kernels.launch import Repeat, launch
from compat._backends.kernels.loaders import arange64


class ActForward(NamedTuple):
    """`out = activation(preact) * probs`."""

    preact: Tensor  # [M,N], or [M,2N] if the activation is gated
    probs: Tensor  # [M]
    out: Tensor  # [M,N]

    def launch(self, activation: Activation) -> Repeat:
        M, N = self.out.shape
        return launch(_act_forward_kernel, ACT_FORWARD, self.out.device, self, M, N, *activation)


class ActBackward(NamedTuple):
    """The gradients of `ActForward`. It also recomputes that op's output, and puts it in `grad`."""

    preact: Tensor  # [M,N], or [M,2N] if the activation is gated
    grad: Tensor  # [M,N]
    row_ids: Tensor  # [T,top_k], as `permute.Sort` gives them
    probs: Tensor  # [M]
    dprobs_bias: Tensor | None  # [M]: what the down bias adds to the gradient of `probs`
    dpreact: Tensor  # like `preact`, and may be `preact` itself
    dtopk_weights: Tensor  # [T,top_k]: the gradient of `probs`, unpermuted

    def launch(self, activation: Activation) -> Repeat:
        M, N = self.grad.shape
        return launch(_act_backward_kernel, ACT_BACKWARD, self.grad.device, self, M, N, *activation)


@triton.jit(do_not_specialize=["M"])
def _act_forward_kernel(
    preact_ptr: tl.tensor,
    probs_ptr: tl.tensor,
    out_ptr: tl.tensor,
    M: tl.int32,
    N: tl.int32,
    ACT: tl.constexpr,
    PAIRING: tl.constexpr,
    LIMIT: tl.constexpr,
    ALPHA: tl.constexpr,
    OFFSET: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    tiles_n = tl.cdiv(N, BLOCK_N)
    for tile in range(tl.program_id(0), tl.cdiv(M, BLOCK_M) * tiles_n, tl.num_programs(0)):
        offs_m = arange64(tile // tiles_n * BLOCK_M, BLOCK_M)[:, None]
        off_n = tile % tiles_n * BLOCK_N
        offs_n = arange64(off_n, BLOCK_N)[None, :]
        at, mask = offs_m * N + offs_n, (offs_m < M) & (offs_n < N)
        if PAIRING == "none":
            act = activate(tl.load(preact_ptr + at, mask, 0).to(tl.float32), ACT, ALPHA)[0]
        else:
            if PAIRING == "halves":
                gate = tl.load(preact_ptr + at + offs_m * N, mask, 0).to(tl.float32)
                up = tl.load(preact_ptr + at + offs_m * N + N, mask, 0).to(tl.float32)
            else:
                offs_2n = arange64(2 * off_n, 2 * BLOCK_N)[None, :]
                pair_ptrs = preact_ptr + offs_m * 2 * N + offs_2n
                pairs = tl.load(pair_ptrs, (offs_m < M) & (offs_2n < 2 * N), 0)
                gate, up = tl.split(pairs.to(tl.float32).reshape(BLOCK_M, BLOCK_N, 2))
            act = glu(gate, up, ACT, LIMIT, ALPHA, OFFSET)[0]
        out_ptrs = out_ptr + at
        tl.store(out_ptrs, act * tl.load(probs_ptr + offs_m, offs_m < M, 0).to(tl.float32), mask)


@triton.jit(do_not_specialize=["M"])
def _act_backward_kernel(
    preact_ptr: tl.tensor,
    grad_ptr: tl.tensor,
    row_ids_ptr: tl.tensor,
    probs_ptr: tl.tensor,
    dprobs_bias_ptr: tl.tensor,
    dpreact_ptr: tl.tensor,
    dtopk_weights_ptr: tl.tensor,
    M: tl.int32,
    N: tl.int32,
    ACT: tl.constexpr,
    PAIRING: tl.constexpr,
    LIMIT: tl.constexpr,
    ALPHA: tl.constexpr,
    OFFSET: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    for tile in range(tl.program_id(0), tl.cdiv(M, BLOCK_M), tl.num_programs(0)):
        slots = arange64(tile * BLOCK_M, BLOCK_M)
        rows = tl.load(row_ids_ptr + slots, slots < M, -1).to(tl.int64)[:, None]
        probs = tl.load(probs_ptr + rows, rows >= 0, 0).to(tl.float32)
        acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for off_n in range(0, N, BLOCK_N):
            offs_n = arange64(off_n, BLOCK_N)[None, :]
            at, mask = rows * N + offs_n, (rows >= 0) & (offs_n < N)
            grad = tl.load(grad_ptr + at, mask, 0).to(tl.float32)
            scaled_grad = grad * probs
            if PAIRING == "none":
                act, dact = activate(tl.load(preact_ptr + at, mask, 0).to(tl.float32), ACT, ALPHA)
                tl.store(dpreact_ptr + at, scaled_grad * dact, mask)
            elif PAIRING == "halves":
                gate = tl.load(preact_ptr + at + rows * N, mask, 0).to(tl.float32)
                up = tl.load(preact_ptr + at + rows * N + N, mask, 0).to(tl.float32)
                act, dgate, dup = glu(gate, up, ACT, LIMIT, ALPHA, OFFSET)
                tl.store(dpreact_ptr + at + rows * N, scaled_grad * dgate, mask)
                tl.store(dpreact_ptr + at + rows * N + N, scaled_grad * dup, mask)
            else:
                offs_2n = arange64(2 * off_n, 2 * BLOCK_N)[None, :]
                pair_at, pair_mask = rows * 2 * N + offs_2n, (rows >= 0) & (offs_2n < 2 * N)
                pairs = tl.load(preact_ptr + pair_at, pair_mask, 0).to(tl.float32)
                gate, up = tl.split(pairs.reshape(BLOCK_M, BLOCK_N, 2))
                act, dgate, dup = glu(gate, up, ACT, LIMIT, ALPHA, OFFSET)
                pairs = tl.join(scaled_grad * dgate, scaled_grad * dup)
                pairs = pairs.reshape(BLOCK_M, 2 * BLOCK_N)
                tl.store(dpreact_ptr + pair_at, pairs, pair_mask)
            acc += grad * act
            tl.store(grad_ptr + at, act * probs, mask)
        dprobs = tl.sum(acc, 1)
        if dprobs_bias_ptr is not None:
            dprobs += tl.sum(tl.load(dprobs_bias_ptr + rows, rows >= 0, 0).to(tl.float32), 1)
        tl.store(dtopk_weights_ptr + slots, dprobs, slots < M)
