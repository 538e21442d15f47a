"""The fused block's forward and backward passes, as sequences of kernels.

The shapes are in this package's docstring. Every operand is contiguous and aligned.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from compat._backends.kernels import configs
from compat._backends.kernels.activation import ActBackward, ActForward
from compat._backends.kernels.fused_gemm import FusedGemm
from compat._backends.kernels.launch import Launcher
from compat._backends.kernels.permute import Permute, Sort
from compat._backends.kernels.skinny import SkinnyGemm, SkinnyWgrad
from compat._backends.kernels.wgrad import Wgrad
from compat._backends.moe.operands import MULTIPLE, Options, Params, Saved
from compat._backends.problem import Problem
from compat._backends.quantized.gemm import quantized_gemm
from compat._backends.quantized.weight import QuantizedWeight
from compat._registry.kernel_support import has_ragged_tma

_launcher = Launcher()


def forward(
    x: Tensor, topk_ids: Tensor, topk_weights: Tensor, params: Params, opts: Options, trains: bool
) -> tuple[Tensor, Saved]:
    M, k_last = topk_ids.numel(), not opts.is_transposed
    routing = Sort(
        topk_ids,
        topk_weights,
        offs=x.new_empty(params.up.shape[0], dtype=torch.int32),
        row_ids=x.new_empty(topk_ids.shape, dtype=torch.int32),
        token_ids=x.new_empty(M, dtype=torch.int32),
        probs=topk_weights.new_empty(M),
    )
    ops = _Ops(routing, (x, topk_ids, topk_weights, *params), opts, trains)
    ops.run(routing)

    rows, up_xa = ops.permute(x, params.up_a, k_last, opts.up_scale)
    hidden, preact = ops.up_gemm_and_activation(rows, params, up_xa, opts, save=trains)
    del rows
    down_xa = ops.skinny_gemm(hidden, params.down_a, k_last, opts.down_scale)
    rows = ops.gemm(hidden, params.down, down_xa, params.down_b, k_last)
    del hidden
    if params.down_bias is None:
        out = ops.unpermute(rows)
    else:
        out = ops.unpermute(rows, params.down_bias, topk_ids, topk_weights)

    _, _, offs, row_ids, token_ids, probs = routing
    return out, Saved(offs, row_ids, token_ids, probs, preact, up_xa, down_xa)


def backward(
    grad: Tensor,
    x: Tensor | None,
    params: Params,
    saved: Saved,
    opts: Options,
    needs_grad: Sequence[bool],
    in_place: bool,
) -> list[Tensor | None]:
    """The gradients that `needs_grad` asks for: of x, of `topk_weights`, and then of `params`.

    A dgrad is a forward GEMM with every matrix transposed, so LoRA's B comes first and A second.
    """
    assert saved.preact is not None
    needs = dict(zip(("x", "topk_weights", *Params._fields), needs_grad, strict=True))
    grads: dict[str, Tensor] = {}
    ops = _Ops(saved, (grad, x, saved.probs, *params), opts, tuple(needs_grad))
    k_last = not opts.is_transposed

    # The down projection's dgrad, and the activation's.
    rows, grad_b = ops.permute(grad, params.down_b, not k_last, opts.down_scale)
    hidden = ops.gemm(rows, params.down, grad_b, params.down_a, not k_last)
    dpreact = saved.preact if in_place else torch.empty_like(saved.preact)
    dweights = grads["topk_weights"] = saved.probs.new_empty(saved.row_ids.shape)
    of_bias = None
    if needs["topk_weights"] and params.down_bias is not None:
        of_bias = ops.dot_by_row(grad, params.down_bias)
    ops.run(
        ActBackward(saved.preact, hidden, saved.row_ids, saved.probs, of_bias, dpreact, dweights),
        activation=opts.activation,
    )

    # The down projection's wgrads. `hidden` now holds the forward pass's values again.
    if needs["down"]:
        grads["down"] = ops.wgrad(hidden, rows, k_last)
    if needs["down_a"]:
        grads["down_a"] = ops.skinny_wgrad(hidden, grad_b, not k_last)
    if needs["down_b"]:
        grads["down_b"] = ops.skinny_wgrad(grad, saved.down_xa, k_last, permute=True)
    del rows, hidden
    if needs["down_bias"]:
        probs = _repeated(saved.probs.to(grad.dtype))
        grads["down_bias"] = ops.skinny_wgrad(grad, probs, False, permute=True)[:, 0].clone()

    # The up projection's dgrad and wgrads.
    grad_b = ops.skinny_gemm(dpreact, params.up_b, not k_last, opts.up_scale)
    if needs["x"]:
        grads["x"] = ops.unpermute(ops.gemm(dpreact, params.up, grad_b, params.up_a, not k_last))
    if needs["up"] and x is not None:
        grads["up"] = ops.wgrad(ops.permute(x)[0], dpreact, k_last)
    if needs["up_a"] and x is not None:
        grads["up_a"] = ops.skinny_wgrad(x, grad_b, not k_last, permute=True)
    if needs["up_b"]:
        grads["up_b"] = ops.skinny_wgrad(dpreact, saved.up_xa, k_last)
    if needs["up_bias"]:
        ones = dpreact.new_ones(len(dpreact), MULTIPLE)
        grads["up_bias"] = ops.skinny_wgrad(dpreact, ones, False)[:, 0].clone()
    return [grads[name] if needed else None for name, needed in needs.items()]


def _repeated(tensor: Tensor) -> Tensor:
    """With a new second dimension of the smallest rank that the skinny kernels take."""
    return tensor[:, None].expand(-1, MULTIPLE, *tensor.shape[1:]).contiguous()


class _Ops:
    """Allocates and launches on one batch's routing. `k_last`: a matrix is stored `[E,N,K]`."""

    def __init__(self, routing: Sort | Saved, inputs: Sequence[Any], *key: Hashable) -> None:
        self._offs, self._row_ids = routing.offs, routing.row_ids
        self._token_ids, self._probs = routing.token_ids, routing.probs
        self._m = self._probs.shape[0]
        self._empty: Callable[..., Tensor] = inputs[0].new_empty
        problem = Problem.of(inputs[0], 1, 1)
        self._tma = has_ragged_tma(problem.gpu)
        # One config for any number of tokens, so that a new number compiles nothing.
        self._config = configs.default(problem, "tma" if self._tma else "wide")
        formats = [tensor.format for tensor in inputs if isinstance(tensor, QuantizedWeight)]
        self.run = _launcher.sequence(inputs, self._config, self._tma, *key, *formats)
        self._quantized_gemm = partial(quantized_gemm, self.run, problem.gpu, offs=self._offs)

    def permute(
        self, x: Tensor, lora_a: Tensor | None = None, k_last: bool = True, scale: float = 1.0
    ) -> tuple[Tensor, Tensor | None]:
        """x's rows in the experts' order, and from the same pass `scale * rows @ lora_a`."""
        rows = self._empty(self._m, x.shape[1])
        if lora_a is None:
            self.run(Permute(x, self._row_ids, rows))
            return rows, None
        return rows, self.skinny_gemm(x, lora_a, k_last, scale, permuted=rows)

    def unpermute(
        self,
        rows: Tensor,
        bias: Tensor | None = None,
        topk_ids: Tensor | None = None,
        topk_weights: Tensor | None = None,
    ) -> Tensor:
        out = self._empty(self._row_ids.shape[0], rows.shape[1])
        self.run(Permute(out, self._row_ids, rows, bias, topk_ids, topk_weights), unpermute=True)
        return out

    def gemm(
        self, x: Tensor, weight: Tensor, xa: Tensor | None, lora_b: Tensor | None, k_last: bool
    ) -> Tensor:
        """`x @ weight + xa @ lora_b`."""
        if isinstance(weight, QuantizedWeight):
            return self._quantized_gemm(x, weight, k_last=k_last, xa=xa, lora_b=lora_b)
        out = self._empty(self._m, weight.shape[1 if k_last else 2])
        op = FusedGemm(x, weight, xa, lora_b, bias=None, offs=self._offs, probs=None, out=out)
        self.run(op, k_last=k_last, config=self._config, tma=self._tma)
        return out

    def up_gemm_and_activation(
        self, x: Tensor, params: Params, xa: Tensor | None, opts: Options, save: bool
    ) -> tuple[Tensor, Tensor | None]:
        """`act(preact) * probs`, and with `save` also `preact`."""
        weight, bias, lora_b = params.up, params.up_bias, params.up_b
        act, k_last = opts.activation, not opts.is_transposed
        n = weight.shape[1 if k_last else 2]
        out = self._empty(self._m, n if act.pairing == "none" else n // 2)
        if isinstance(weight, QuantizedWeight):  # whose GEMMs have no activation epilogue
            y = self._quantized_gemm(x, weight, k_last=k_last, bias=bias, xa=xa, lora_b=lora_b)
            self.run(ActForward(y, self._probs, out), activation=act)
            return out, y if save else None
        preact = self._empty(self._m, n) if save else None
        views = preact.chunk(2, 1) if preact is not None and act.pairing == "halves" else [preact]
        config = self._config
        if act.pairing == "interleaved" and not self._tma:
            config = configs.for_interleaved(config)
        op = FusedGemm(x, weight, xa, lora_b, bias, self._offs, self._probs, out, *views)
        self.run(op, k_last=k_last, config=config, tma=self._tma, activation=act)
        return out, preact

    def wgrad(self, x: Tensor, grad: Tensor, k_last: bool) -> Tensor:
        a, b = (grad, x) if k_last else (x, grad)
        out = self._empty(self._offs.shape[0], a.shape[1], b.shape[1])
        self.run(Wgrad(a, b, self._offs, out))
        return out

    def skinny_gemm(
        self,
        x: Tensor,
        lora_a: Tensor | None,
        k_last: bool,
        scale: float,
        permuted: Tensor | None = None,
    ) -> Tensor | None:
        """`scale * x @ lora_a`, or None without LoRA."""
        if lora_a is None:
            return None
        xa = self._empty(self._m, lora_a.shape[1 if k_last else 2])
        ids = None if permuted is None else self._token_ids
        self.run(SkinnyGemm(x, ids, lora_a, self._offs, permuted, xa), k_last=k_last, scale=scale)
        return xa

    def skinny_wgrad(
        self, wide: Tensor, narrow: Tensor | None, rank_last: bool, permute: bool = False
    ) -> Tensor:
        """Each expert's `wide.T @ narrow`. With `permute`, `wide` has one row for each token."""
        assert narrow is not None
        n, rank = wide.shape[1], narrow.shape[1]
        out = self._empty(self._offs.shape[0], *((n, rank) if rank_last else (rank, n)))
        token_ids = self._token_ids if permute else None
        self.run(SkinnyWgrad(wide, token_ids, narrow, self._offs, out), rank_last=rank_last)
        return out

    def dot_by_row(self, x: Tensor, vectors: Tensor) -> Tensor:
        """For each row, the dot product of its token's row of x and its expert's vector."""
        dots = self._empty(self._m, MULTIPLE)
        op = SkinnyGemm(x, self._token_ids, _repeated(vectors), self._offs, permuted=None, xa=dots)
        self.run(op, k_last=True, scale=1.0)
        return dots[:, 0].contiguous()
