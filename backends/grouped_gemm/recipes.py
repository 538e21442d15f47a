"""The three products in one of TE's recipes: each group is padded, quantised and multiplied.

Each expert has scales of its own, as in TE's `GroupedLinear`. The backward pass quantises its
operands again, so that only plain tensors are kept, which recomputation and offloading can see.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from compat._backends.grouped_gemm import autograd
from compat._backends.grouped_gemm.backend import TakesRecipes
from compat._backends.grouped_gemm.dispatch import choose
from compat._backends.grouped_gemm.groups import PaddedGroups, finish_rows, safe_ends
from compat._backends.problem import Problem
from compat._registry.kernel_support import te_drops_split_k_tail, torch_drops_split_k_tail
from compat._registry.precision import padding_multiple
from compat._te.recipes import Quantizers, quantizers_of, splits_accumulator


def matmul_in_recipe(
    x: Tensor, weight: Tensor, offs: Tensor, bias: Tensor | None, recipe: Any, requested: str
) -> Tensor:
    if torch.compiler.is_compiling():  # not as a decorator, which would import Dynamo for everyone
        eager: autograd.Product = torch.compiler.disable(matmul_in_recipe)
        return eager(x, weight, offs, bias, recipe, requested)
    problem = Problem.of_call(x, weight, recipe)
    with autograd.on_device_of(x):
        backend = choose(problem, requested)
        assert isinstance(backend, TakesRecipes)
        assert problem.gpu
        offs = offs.cpu()
        multiple = padding_multiple(recipe, problem.gpu.arch)
        drops_tail = te_drops_split_k_tail(problem.gpu) or torch_drops_split_k_tail(problem.gpu)
        groups = PaddedGroups(offs, len(x), multiple, x.device, drops_tail)
        steps = _Products(recipe, quantizers_of(recipe, problem.gpu), backend, groups)
        multiply: autograd.Product = _Matmul.apply
        return multiply(x, weight, offs, bias, steps)


class _Products:
    """In TE's terms: a weight is `[N,K]`, and a layout names its operand's transposition first."""

    def __init__(
        self, recipe: Any, quantizers: Quantizers, backend: TakesRecipes, groups: PaddedGroups
    ) -> None:
        self._recipe, self._backend, self.groups = recipe, backend, groups
        self.quantizers = quantizers

    def rows(self, x: Tensor, quantizer: Any, by_columns: bool) -> list[Any]:
        _set_usage(quantizer, by_columns)
        return self._backend.quantize_groups(self.groups.spread(x), self.groups.sizes, quantizer)

    def by_weight(self, rows: list[Any], weight: Tensor, like: Tensor, product: str) -> Tensor:
        groups, is_forward = self.groups, product == "fprop"
        n = weight.shape[2 if is_forward else 1]
        matrices = (groups.matrix(weight[expert].T) for expert in groups.experts)
        _set_usage(self.quantizers.weight, not is_forward)
        weights = [self.quantizers.weight.quantize(matrix) for matrix in matrices]
        out = like.new_empty(sum(groups.sizes), groups.rounded(n))
        self._multiply(
            weights, rows, out.split(groups.sizes), "TN" if is_forward else "NN", product
        )
        return groups.gathered(out, n)

    def weight_gradient(self, x: Tensor, grads: list[Any], shape: torch.Size) -> Tensor:
        groups, (count, k, n) = self.groups, shape
        out = x.new_empty(count, groups.rounded(n), groups.rounded(k))
        for empty in set(range(count)).difference(groups.experts):
            out[empty].zero_()
        results = [out[expert] for expert in groups.experts]
        self._multiply(self.rows(x, self.quantizers.x, True), grads, results, "NT", "wgrad")
        return out[:, :n, :k].mT

    def _multiply(
        self, a: list[Any], b: list[Any], results: Sequence[Tensor], layout: str, product: str
    ) -> None:
        splits = splits_accumulator(self._recipe, product)
        self._backend.multiply_quantized(a, b, results, self.groups.sizes, layout, splits)


def _set_usage(quantizer: Any, by_columns: bool) -> None:
    # Always by rows too: not every release can quantise by columns alone.
    quantizer.set_usage(rowwise=True, columnwise=by_columns)


class _Matmul(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, offs: Tensor, bias: Tensor | None, steps: _Products
    ) -> Tensor:
        ctx.steps, ctx.shape = steps, weight.shape
        ctx.is_empty = not (steps.groups.sizes and weight.numel())
        autograd.save_operands(ctx, x, weight, offs)
        if ctx.is_empty:
            out = x.new_zeros(len(x), weight.shape[2])
        else:
            out = steps.by_weight(steps.rows(x, steps.quantizers.x, False), weight, x, "fprop")
        return out if bias is None or not len(offs) else finish_rows(out, safe_ends(x, offs), bias)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight, offs), steps, needs = ctx.saved_tensors, ctx.steps, ctx.needs_input_grad
        x_grad = weight_grad = bias_grad = None
        if ctx.is_empty:
            x_grad, weight_grad = grad.new_zeros(len(grad), ctx.shape[1]), grad.new_zeros(ctx.shape)
        elif needs[0] or needs[1]:
            grads = steps.rows(grad, steps.quantizers.grad, needs[1])
            x_grad = steps.by_weight(grads, weight, grad, "dgrad") if needs[0] else None
            weight_grad = steps.weight_gradient(x, grads, ctx.shape) if needs[1] else None
        if needs[3]:
            bias_grad = autograd.bias_gradient(grad, offs, autograd.wgrad_op, "auto")
        return x_grad, weight_grad, None, bias_grad, None
