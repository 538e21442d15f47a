"""The fused block's forward and backward passes, as sequences of kernels.

Every operand is contiguous and aligned.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from compat._backends.activations import Gate
from compat._backends.grouped_gemm.triton_backend import launch_outer
from compat._backends.kernels import configs, permute, skinny
from compat._backends.kernels.activation import gate_gradient, gate_pass
from compat._backends.kernels.fused_gemm import product
from compat._backends.kernels.launch import Launcher
from compat._backends.problem import Problem
from compat._backends.quantized.gemm import multiply
from compat._backends.quantized.weight import QuantizedWeight
from compat._registry.kernel_support import has_ragged_tma

_launcher = Launcher()
_LEAST_RANK = 16
_NO_BIAS = (None, None, None)


class Parameters(NamedTuple):
    up: Tensor
    up_bias: Tensor | None
    up_a: Tensor | None
    up_b: Tensor | None
    down: Tensor
    down_bias: Tensor | None
    down_a: Tensor | None
    down_b: Tensor | None


class Options(NamedTuple):
    gate: Gate
    is_transposed: bool
    up_scale: float
    down_scale: float


class Routing(NamedTuple):
    ends: Tensor
    rows: Tensor  # by choice
    tokens: Tensor  # by row
    weights: Tensor  # by row


class Kept(NamedTuple):
    """Of the wide activations only the gate's input: the gathered rows cost less to make again."""

    gate_input: Tensor | None
    up_low: Tensor | None
    down_low: Tensor | None


def forward(
    x: Tensor, index: Tensor, weights: Tensor, held: Parameters, options: Options, keeps: bool
) -> tuple[Tensor, Routing, Kept]:
    count = index.numel()
    route = Routing(
        x.new_empty(held.up.shape[0], dtype=torch.int32),
        x.new_empty(index.shape, dtype=torch.int32),
        x.new_empty(count, dtype=torch.int32),
        weights.new_empty(count),
    )
    steps = _Steps(route, (x, index, weights, *held), options, keeps)
    steps.run(permute.sort, (index, weights, *route))
    k_last = not options.is_transposed

    rows, up_low = steps.gather(x, held.up_a, k_last, options.up_scale)
    hidden, gate_input = steps.gated_product(rows, held, up_low, options.gate, k_last, keeps)
    del rows
    down_low = steps.project(hidden, held.down_a, k_last, options.down_scale)
    out = steps.product(hidden, held.down, down_low, held.down_b, k_last)
    del hidden
    bias = _NO_BIAS if held.down_bias is None else (held.down_bias, index, weights)
    return steps.sum_by_token(out, bias), route, Kept(gate_input, up_low, down_low)


def backward(
    grad: Tensor,
    x: Tensor | None,
    held: Parameters,
    route: Routing,
    kept: Kept,
    options: Options,
    needs: Sequence[bool],
    may_overwrite: bool,
) -> list[Tensor | None]:
    """The gradients that `needs` asks for: of x, of the router's weights, then of `held`."""
    assert kept.gate_input is not None
    wanted = dict(zip(("x", "weights", *Parameters._fields), needs, strict=True))
    grads: dict[str, Tensor] = {}
    steps = _Steps(route, (grad, x, route.weights, *held), options, tuple(needs))
    k_last = not options.is_transposed

    rows, low = steps.gather(grad, held.down_b, not k_last, options.down_scale)
    hidden = steps.product(rows, held.down, low, held.down_a, not k_last)
    inner = kept.gate_input if may_overwrite else torch.empty_like(kept.gate_input)
    grads["weights"] = route.weights.new_empty(route.rows.shape)
    from_bias = None
    if wanted["weights"] and held.down_bias is not None:
        from_bias = steps.dot_by_row(grad, held.down_bias)
    results = (inner, grads["weights"])
    operands = (kept.gate_input, hidden, route.rows, route.weights, from_bias, *results)
    steps.run(gate_gradient, operands, options.gate)  # `hidden` is the activation from here on
    if wanted["down"]:
        grads["down"] = steps.weight_gradient(hidden, rows, k_last)
    if wanted["down_a"]:
        grads["down_a"] = steps.thin_outer(hidden, low, not k_last)
    if wanted["down_b"]:
        grads["down_b"] = steps.thin_outer(grad, kept.down_low, k_last, is_by_token=True)
    del rows, hidden, operands
    if wanted["down_bias"]:
        probs = _as_rank(route.weights.to(grad.dtype))
        grads["down_bias"] = steps.thin_outer(grad, probs, False, is_by_token=True)[:, 0].clone()

    low = steps.project(inner, held.up_b, not k_last, options.up_scale)
    if wanted["x"]:
        grads["x"] = steps.sum_by_token(steps.product(inner, held.up, low, held.up_a, not k_last))
    if wanted["up"] and x is not None:
        grads["up"] = steps.weight_gradient(steps.gather(x)[0], inner, k_last)
    if wanted["up_a"] and x is not None:
        grads["up_a"] = steps.thin_outer(x, low, not k_last, is_by_token=True)
    if wanted["up_b"]:
        grads["up_b"] = steps.thin_outer(inner, kept.up_low, k_last)
    if wanted["up_bias"]:
        ones = inner.new_ones(len(inner), _LEAST_RANK)
        grads["up_bias"] = steps.thin_outer(inner, ones, False)[:, 0].clone()
    return [grads[name] if is_wanted else None for name, is_wanted in wanted.items()]


def _as_rank(tensor: Tensor) -> Tensor:
    """Repeat it along a new second dimension, as often as the thin kernels need."""
    return tensor[:, None].expand(-1, _LEAST_RANK, *tensor.shape[1:]).contiguous()


class _Steps:
    """The kernels, on one batch's routing. `k_last` says that a matrix is stored `[E,N,K]`."""

    def __init__(self, route: Routing, inputs: Sequence[Any], *settings: Hashable) -> None:
        self._route, self._count = route, route.tokens.shape[0]
        self._new: Callable[..., Tensor] = inputs[0].new_empty
        problem = Problem.of(inputs[0], 1, 1)
        has_tma = has_ragged_tma(problem.gpu)
        # The same tiles for any number of tokens, so that a new number compiles nothing.
        self._launch = (configs.usual(problem, "tma" if has_tma else "wide"), has_tma)
        formats = (each.format for each in inputs if isinstance(each, QuantizedWeight))
        self.run = _launcher.sequence(inputs, self._launch, *settings, *formats)
        self._quantized = partial(multiply, self.run, problem.gpu, offs=route.ends)

    def gather(
        self, x: Tensor, factor: Tensor | None = None, k_last: bool = True, scale: float = 1.0
    ) -> tuple[Tensor, Tensor | None]:
        """The tokens in the experts' order, and their product with any factor."""
        rows = self._new(self._count, x.shape[1])
        if factor is None:
            self.run(permute.move, (x, self._route.rows, rows, *_NO_BIAS), False)
        return rows, self.project(x, factor, k_last, scale, rows)

    def sum_by_token(self, rows: Tensor, bias: Sequence[Tensor | None] = _NO_BIAS) -> Tensor:
        """Sum each token's rows. `bias` is the experts' biases, the index and the weights."""
        out = self._new(self._route.rows.shape[0], rows.shape[1])
        self.run(permute.move, (out, self._route.rows, rows, *bias), True)
        return out

    def dot_by_row(self, x: Tensor, vectors: Tensor) -> Tensor:
        """For each row, its token's row of x times its expert's vector."""
        route, dots = self._route, self._new(self._count, _LEAST_RANK)
        operands = (x, route.tokens, _as_rank(vectors), route.ends, None, dots)
        self.run(skinny.project, operands, True, 1.0)
        return dots[:, 0].contiguous()

    def project(
        self,
        x: Tensor,
        factor: Tensor | None,
        k_last: bool,
        scale: float,
        gathered: Tensor | None = None,
    ) -> Tensor | None:
        if factor is None:
            return None
        low = self._new(self._count, factor.shape[1 if k_last else 2])
        tokens = None if gathered is None else self._route.tokens
        self.run(
            skinny.project, (x, tokens, factor, self._route.ends, gathered, low), k_last, scale
        )
        return low

    def product(
        self, x: Tensor, weight: Tensor, low: Tensor | None, factor: Tensor | None, k_last: bool
    ) -> Tensor:
        if isinstance(weight, QuantizedWeight):
            return self._quantized(x, weight, k_last=k_last, low=low, factor=factor)
        out = self._new(self._count, weight.shape[1 if k_last else 2])
        operands = (x, weight, low, factor, None, self._route.ends, None, out, None, None)
        self.run(product, operands, k_last, None, *self._launch)
        return out

    def gated_product(
        self, x: Tensor, held: Parameters, low: Tensor | None, gate: Gate, k_last: bool, keeps: bool
    ) -> tuple[Tensor, Tensor | None]:
        width = held.up.shape[1 if k_last else 2]
        out = self._new(self._count, width if gate.pairing == "none" else width // 2)
        if isinstance(held.up, QuantizedWeight):
            terms: dict[str, Any] = {"bias": held.up_bias, "low": low, "factor": held.up_b}
            gate_input = self._quantized(x, held.up, k_last=k_last, **terms)
            self.run(gate_pass, (gate_input, self._route.weights, out), gate)
            return out, gate_input if keeps else None
        kept = self._new(self._count, width) if keeps else None
        parts = kept.chunk(2, 1) if kept is not None and gate.pairing == "halves" else (kept, None)
        inputs = (x, held.up, low, held.up_b, held.up_bias, self._route.ends, self._route.weights)
        sizes, has_tma = self._launch
        if gate.pairing == "interleaved" and not has_tma:
            sizes = configs.for_interleaved_gate(sizes)
        self.run(product, (*inputs, out, *parts), k_last, gate, sizes, has_tma)
        return out, kept

    def weight_gradient(self, inputs: Tensor, grad: Tensor, k_last: bool) -> Tensor:
        left, right = (grad, inputs) if k_last else (inputs, grad)
        out = self._new(self._route.ends.shape[0], left.shape[1], right.shape[1])
        self.run(launch_outer, (left, right, self._route.ends, out))
        return out

    def thin_outer(
        self, wide: Tensor, narrow: Tensor | None, rank_last: bool, is_by_token: bool = False
    ) -> Tensor:
        assert narrow is not None
        sizes, ends = (wide.shape[1], narrow.shape[1]), self._route.ends
        out = self._new(ends.shape[0], *(sizes if rank_last else reversed(sizes)))
        tokens = self._route.tokens if is_by_token else None
        self.run(skinny.outer, (wide, tokens, narrow, ends, out), rank_last)
        return out
