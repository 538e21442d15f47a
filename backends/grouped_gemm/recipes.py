"""fprop, dgrad and wgrad in one of TE's recipes: each group is padded, quantized and multiplied.

Each expert has scales of its own, as in TE's `GroupedLinear`. The backward pass quantizes its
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
from compat._backends.layout import Weights, shape_of, tensors_of
from compat._backends.problem import Problem
from compat._registry.kernel_support import te_drops_split_k_tail, torch_drops_split_k_tail
from compat._registry.precision import padding_multiple
from compat._te.recipes import Quantizers, quantizers_of, splits_accumulator


def matmul_in_recipe(
    x: Tensor, weight: Weights, offs: Tensor, bias: Tensor | None, recipe: Any, requested: str
) -> Tensor:
    if torch.compiler.is_compiling():  # not as a decorator, which would import Dynamo for everyone
        eager: autograd.TensorFunction = torch.compiler.disable(matmul_in_recipe)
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
        gemms = _RecipeGemms(recipe, quantizers_of(recipe, problem.gpu), backend, groups)
        apply: autograd.TensorFunction = _RecipeMm.apply
        return apply(x, offs, bias, gemms, *tensors_of(weight))


class _RecipeGemms:
    """In TE's terms: a weight is `[N,K]`, and a layout names its operand's transposition first."""

    def __init__(
        self, recipe: Any, quantizers: Quantizers, backend: TakesRecipes, groups: PaddedGroups
    ) -> None:
        self._recipe, self._backend, self.groups = recipe, backend, groups
        self.quantizers = quantizers

    def quantize(self, x: Tensor, quantizer: Any, columnwise: bool) -> list[Any]:
        _set_usage(quantizer, columnwise)
        return self._backend.quantize_groups(self.groups.pad(x), self.groups.sizes, quantizer)

    def gemm(self, rows: list[Any], weight: Weights, like: Tensor, kind: str) -> Tensor:
        groups, is_fprop = self.groups, kind == "fprop"
        n = shape_of(weight)[2 if is_fprop else 1]
        matrices = (groups.pad_matrix(weight[expert].T) for expert in groups.experts)
        _set_usage(self.quantizers.weight, not is_fprop)
        weights = [self.quantizers.weight.quantize(matrix) for matrix in matrices]
        out = like.new_empty(sum(groups.sizes), groups.round_up(n))
        self._te_gemm(weights, rows, out.split(groups.sizes), "TN" if is_fprop else "NN", kind)
        return groups.unpad(out, n)

    def wgrad(self, x: Tensor, grads: list[Any], shape: tuple[int, ...]) -> Tensor:
        groups, (E, k, n) = self.groups, shape
        out = x.new_empty(E, groups.round_up(n), groups.round_up(k))
        for empty in set(range(E)).difference(groups.experts):
            out[empty].zero_()
        results = [out[expert] for expert in groups.experts]
        self._te_gemm(self.quantize(x, self.quantizers.x, True), grads, results, "NT", "wgrad")
        return out[:, :n, :k].mT

    def _te_gemm(
        self, a: list[Any], b: list[Any], results: Sequence[Tensor], layout: str, kind: str
    ) -> None:
        splits = splits_accumulator(self._recipe, kind)
        self._backend.te_gemm(a, b, results, self.groups.sizes, layout, splits)


def _set_usage(quantizer: Any, columnwise: bool) -> None:
    # Always rowwise too: not every release can quantize columnwise alone.
    quantizer.set_usage(rowwise=True, columnwise=columnwise)


class _RecipeMm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        offs: Tensor,
        bias: Tensor | None,
        gemms: _RecipeGemms,
        *tensors: Tensor,
    ) -> Tensor:
        weight = tensors[0] if tensors[0].ndim == 3 else tensors
        ctx.gemms, ctx.shape = gemms, shape_of(weight)
        ctx.is_empty = not (gemms.groups.sizes and tensors[0].numel())
        autograd.save_operands(ctx, x, weight, offs)
        if ctx.is_empty:
            out = x.new_zeros(len(x), ctx.shape[2])
        else:
            out = gemms.gemm(gemms.quantize(x, gemms.quantizers.x, False), weight, x, "fprop")
        return out if bias is None or not len(offs) else finish_rows(out, safe_ends(x, offs), bias)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, offs, *tensors), gemms = ctx.saved_tensors, ctx.gemms
        weight = tuple(tensors) if ctx.is_sequence else tensors[0]
        needs_x, _, needs_bias, _, *needs_weights = ctx.needs_input_grad
        needs_weight = any(needs_weights)
        x_grad = stacked = bias_grad = None
        if ctx.is_empty:
            x_grad, stacked = grad.new_zeros(len(grad), ctx.shape[1]), grad.new_zeros(ctx.shape)
        elif needs_x or needs_weight:
            grads = gemms.quantize(grad, gemms.quantizers.grad, needs_weight)
            x_grad = gemms.gemm(grads, weight, grad, "dgrad") if needs_x else None
            stacked = gemms.wgrad(x, grads, ctx.shape) if needs_weight else None
        if needs_bias:
            bias_grad = autograd.bias_gradient(grad, offs, autograd.wgrad_op, "auto")
        weight_grads = autograd.split_gradient(ctx, stacked, needs_weights)
        return (x_grad, None, bias_grad, None, *weight_grads)
