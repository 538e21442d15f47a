"""`grouped_mm` and `explain_grouped_mm`, and the checks of their arguments."""

import os

import torch
from torch import Tensor

from compat._backends.grouped_gemm import dispatch, repeated
from compat._backends.grouped_gemm.arguments import (
    Integers,
    WeightsLike,
    as_offsets,
    as_weights,
    check_offsets,
    check_rank,
    check_weights,
    require_frozen,
)
from compat._backends.grouped_gemm.autograd import GroupedMm, is_plain, matmul_op
from compat._backends.grouped_gemm.dispatch import BACKENDS
from compat._backends.grouped_gemm.recipes import matmul_in_recipe
from compat._backends.layout import Weights, shape_of
from compat._backends.problem import Problem
from compat._backends.quantized.weight import QuantizedWeight
from compat._utils.errors import InvalidType, InvalidValue
from compat._utils.torch import direct_apply

_CALLER = "grouped_mm"
_ENV_VAR = "COMPAT_GROUPED_GEMM"
_AUTOCAST_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
_DTYPES = (*_AUTOCAST_DTYPES, torch.float64)
_apply_eagerly = direct_apply(GroupedMm)


def grouped_mm(
    x: Tensor,
    weight: WeightsLike,
    offs: Integers | None = None,
    *,
    counts: Integers | None = None,
    bias: Tensor | None = None,
    backend: str = "auto",
    recipe: object = None,
) -> Tensor:
    """Multiply each group of x's rows by its own matrix. Differentiable.

    `x` is `[M,K]`, `weight` is `[E,K,N]` or a sequence of `[K,N]` matrices, and `bias` is `[E,N]`.
    Give either `offs`, the row at which each group ends, or `counts`, each group's number of rows.
    The result is `[M,N]`, with zeros in the rows after the last group. The weight may come from
    `quantize`. With one of TE's recipes, fprop, dgrad and wgrad use its formats.
    """
    backend, offs = requested_backend(backend), as_offsets(_CALLER, offs, counts)
    key = repeated.key_of(x, weight, offs, backend) if bias is None and recipe is None else None
    if key is not None and (step := repeated.steps.get(key)):
        return repeated.repeat(x, weight, offs, step)

    rows, matrices, bias = _checked_operands(x, weight, offs, bias, recipe)
    if recipe is not None:
        return matmul_in_recipe(rows, matrices, offs, bias, recipe, backend)
    tensors = (matrices,) if isinstance(matrices, Tensor) else matrices
    if not is_plain(rows, offs, bias, *tensors):
        return matmul_op(rows, matrices, offs, bias, backend)
    out: Tensor = _apply_eagerly(rows, offs, bias, backend, *tensors)
    if key is not None and rows is x and tensors[0] is weight:  # autocast has cast neither
        repeated.remember(key, x, tensors[0], offs, backend)
    return out


def explain_grouped_mm(
    x: Tensor,
    weight: WeightsLike,
    offs: Integers | None = None,
    *,
    counts: Integers | None = None,
    bias: Tensor | None = None,
    backend: str = "auto",
    recipe: object = None,
) -> dispatch.Explanation:
    """Say which backend `grouped_mm` would use for these arguments, and what stops each other."""
    x, weight, _ = _checked_operands(x, weight, as_offsets(_CALLER, offs, counts), bias, recipe)
    return dispatch.explain(Problem.of_call(x, weight, recipe), requested_backend(backend))


def requested_backend(argument: str) -> str:
    """The argument, unless that is "auto" and the environment names a backend."""
    name = (os.environ.get(_ENV_VAR, "").strip() or "auto") if argument == "auto" else argument
    if name != "auto" and name not in BACKENDS:
        source = _ENV_VAR if argument == "auto" else "backend"
        raise InvalidValue(
            f"grouped_mm: {source}={name!r} names no backend. Use auto, {', '.join(BACKENDS)}."
        )
    return name


def _checked_operands(
    x: Tensor, weight: WeightsLike, offs: Tensor, bias: Tensor | None, recipe: object
) -> tuple[Tensor, Weights, Tensor | None]:
    """Check the arguments, and return x, weight and bias after any autocast."""
    check_rank(_CALLER, "x", x, 2, "[M, K]")
    if isinstance(weight, Tensor) and weight.ndim == 3:
        groups, k, n = weight.shape
    else:
        weight = as_weights(_CALLER, "weight", weight)
        check_weights(_CALLER, "weight", weight)
        groups, k, n = shape_of(weight)
    if x.shape[1] != k:
        hint = " For a weight stored as [E, N, K], pass weight.mT, or each matrix's .mT."
        raise InvalidValue(
            f"grouped_mm: x {list(x.shape)} and weight {[groups, k, n]} differ in K; "
            f"they must be [M, K] and [E, K, N].{hint if x.shape[1] == n else ''}"
        )
    check_offsets(_CALLER, offs, groups, x)
    if bias is not None:
        check_rank(_CALLER, "bias", bias, 2, "[E, N]")
        if bias.shape != (groups, n):
            raise InvalidValue(
                f"grouped_mm: bias must have shape [E, N] = {[groups, n]}, not {list(bias.shape)}."
            )
    if isinstance(weight, QuantizedWeight):
        require_frozen(weight)
        if recipe is not None:
            raise InvalidValue(
                "grouped_mm: a recipe quantizes the weight itself, and this one is quantized "
                "already. Leave out the recipe, or pass the weight's values."
            )

    device = x.device.type
    if device != "meta" and torch.is_autocast_enabled(device):
        dtype = torch.get_autocast_dtype(device)
        x, bias = _autocast(x, dtype), None if bias is None else _autocast(bias, dtype)
        if isinstance(weight, Tensor):
            weight = _autocast(weight, dtype)
        else:
            weight = tuple([_autocast(matrix, dtype) for matrix in weight])

    if x.dtype not in _DTYPES:
        raise InvalidType(f"grouped_mm: x is {x.dtype}. Cast it to one of {_DTYPES}.")
    _check_like_x("weight", weight if isinstance(weight, Tensor) else weight[0], x)
    if bias is not None:
        _check_like_x("bias", bias, x)
    return x, weight, bias


def _check_like_x(name: str, tensor: Tensor, x: Tensor) -> None:
    if tensor.dtype != x.dtype and not isinstance(tensor, QuantizedWeight):
        raise InvalidType(
            f"grouped_mm: {name} is {tensor.dtype} and x is {x.dtype}. "
            "Cast them to one dtype, or call under torch.autocast."
        )
    if tensor.device != x.device:
        raise InvalidValue(
            f"grouped_mm: {name} is on {tensor.device} and x on {x.device}. "
            "Move them to one device."
        )


def _autocast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    is_cast = tensor.dtype in _AUTOCAST_DTYPES and not isinstance(tensor, QuantizedWeight)
    return tensor.to(dtype) if is_cast else tensor
