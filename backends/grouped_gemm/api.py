"""`grouped_mm` and `explain_grouped_mm`, and the checks of their arguments."""

import os

import torch
from torch import Tensor

from compat._backends.grouped_gemm import dispatch
from compat._backends.grouped_gemm.autograd import (
    GroupedMm,
    TensorFunction,
    grouped_mm_op,
    is_plain,
)
from compat._backends.grouped_gemm.dispatch import BACKENDS
from compat._backends.grouped_gemm.recipes import matmul_in_recipe
from compat._backends.problem import Problem
from compat._backends.quantized.weight import QuantizedWeight
from compat._utils.errors import InvalidType, InvalidValue, Unsupported

_ENV_VAR = "COMPAT_GROUPED_GEMM"
_AUTOCAST_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
_DTYPES = (*_AUTOCAST_DTYPES, torch.float64)


def grouped_mm(
    x: Tensor,
    weight: Tensor,
    offs: Tensor,
    *,
    bias: Tensor | None = None,
    backend: str = "auto",
    recipe: object = None,
) -> Tensor:
    """Multiply each group of x's rows by its own matrix. Differentiable.

    `x` is `[M,K]`, `weight` is `[E,K,N]`, `bias` is `[E,N]`, and `offs[e]` is the row at which
    group `e` ends. The result is `[M,N]`, with zeros in the rows past the last offset. The weight
    may come from `quantize`. With one of TE's recipes, fprop, dgrad and wgrad use its formats.
    """
    backend = requested_backend(backend)
    x, weight, bias = _checked_operands(x, weight, offs, bias, recipe)
    if recipe is not None:
        return matmul_in_recipe(x, weight, offs, bias, recipe, backend)
    gemm: TensorFunction = GroupedMm.apply if is_plain(x, weight, offs, bias) else grouped_mm_op
    return gemm(x, weight, offs, bias, backend)


def explain_grouped_mm(
    x: Tensor,
    weight: Tensor,
    offs: Tensor,
    *,
    bias: Tensor | None = None,
    backend: str = "auto",
    recipe: object = None,
) -> dispatch.Explanation:
    """Say which backend `grouped_mm` would use for these arguments, and what stops each other."""
    x, weight, _ = _checked_operands(x, weight, offs, bias, recipe)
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
    x: Tensor, weight: Tensor, offs: Tensor, bias: Tensor | None, recipe: object
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Check the arguments, and return x, weight and bias after any autocast."""
    _check_rank("x", x, 2, "[M, K]")
    _check_rank("weight", weight, 3, "[E, K, N]")
    _check_rank("offs", offs, 1, "[E]")
    if bias is not None:
        _check_rank("bias", bias, 2, "[E, N]")
    _check_sizes(x, weight, offs, bias)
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
        x, weight = _autocast(x, dtype), _autocast(weight, dtype)
        bias = None if bias is None else _autocast(bias, dtype)

    if x.dtype not in _DTYPES:
        raise InvalidType(f"grouped_mm: x is {x.dtype}. Cast it to one of {_DTYPES}.")
    if offs.dtype not in (torch.int32, torch.int64):
        raise InvalidType(f"grouped_mm: offs is {offs.dtype}. Cast it to torch.int32 or int64.")
    _check_like_x("weight", weight, x)
    if bias is not None:
        _check_like_x("bias", bias, x)
    if offs.device != x.device and offs.device.type != "cpu":
        raise InvalidValue(
            f"grouped_mm: offs is on {offs.device} and x on {x.device}. "
            "Move offs to x's device or to the CPU."
        )
    return x, weight, bias


def require_frozen(weight: QuantizedWeight) -> None:
    if weight.requires_grad and torch.is_grad_enabled():
        raise Unsupported(
            "A quantized weight gets no gradient. Call its requires_grad_(False); or to train in "
            "low precision, give grouped_mm the values and a `recipe`."
        )


def _check_rank(name: str, tensor: object, rank: int, shape: str) -> None:
    if not isinstance(tensor, Tensor):
        raise InvalidType(
            f"grouped_mm: {name} must be a tensor of shape {shape}, not {type(tensor).__name__}."
        )
    if tensor.ndim != rank:
        raise InvalidValue(f"grouped_mm: {name} must have shape {shape}, not {list(tensor.shape)}.")


def _check_sizes(x: Tensor, weight: Tensor, offs: Tensor, bias: Tensor | None) -> None:
    groups, k, n = weight.shape
    if x.shape[1] != k:
        hint = " For a weight stored as [E, N, K], pass weight.mT." if x.shape[1] == n else ""
        raise InvalidValue(
            f"grouped_mm: x {list(x.shape)} and weight {list(weight.shape)} differ in K; "
            f"they must be [M, K] and [E, K, N].{hint}"
        )
    if offs.shape[0] != groups:
        raise InvalidValue(
            f"grouped_mm: offs has {offs.shape[0]} entries and weight has {groups} groups. "
            "Give each group's end, with no leading zero."
        )
    if bias is not None and bias.shape != (groups, n):
        raise InvalidValue(
            f"grouped_mm: bias must have shape [E, N] = {[groups, n]}, not {list(bias.shape)}."
        )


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
