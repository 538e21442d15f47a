"""What a child process does for `--bench`."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor
from torch.utils.benchmark import Timer

import compat
from compat._environment.gpus import current_gpu
from compat._quant.formats import WEIGHT_FORMATS
from compat._selftest.cases.grouped_gemm import GRADIENTS, reference
from compat._selftest.cases.quantized import FORMATS
from compat._selftest.records import Shape, Timing
from compat._selftest.suite import assert_within, error

_SECONDS = 0.15  # for one measurement
# A backend may quantize x as well.
_LIMITS = {
    name: 0.06 if format.elements_per_byte == 1 else 0.2 for name, format in WEIGHT_FORMATS.items()
}


def explain(shape: Shape) -> tuple[str | None, dict[str, tuple[str, ...]]]:
    """What `auto` takes, and each backend's obstacles."""
    explanation = compat.explain_grouped_mm(*_operands(shape)[:3])
    return explanation.backend, dict(explanation.obstacles)


def measure(shape: Shape, backend: str) -> Timing:
    """Check the backend's result, and time it only if that is right."""
    x, weight, offs, grad = _operands(shape)

    def forward() -> Tensor:
        return compat.grouped_mm(x, weight, offs, backend=backend)

    def training() -> tuple[Tensor, ...]:
        return torch.autograd.grad(forward(), [t for t in (x, weight) if t.requires_grad], grad)

    with torch.no_grad():
        values = compat.dequantize(weight)
        errors = {"the result": _error_by_rows(forward(), reference(x, values, offs))}
        expected = reference(grad, values.mT, offs)
    errors[GRADIENTS[0]] = _error_by_rows(training()[0], expected)
    assert_within(errors, _LIMITS.get(shape.precision, 0.01))
    return Timing("passed", forward_ms=_milliseconds(forward), training_ms=_milliseconds(training))


def _error_by_rows(actual: Tensor, expected: Tensor) -> float:
    """In pieces, since a whole result may not fit in float64."""
    pieces = zip(actual.split(4096), expected.split(4096), strict=True)
    return float(torch.tensor([error(*pair) for pair in pieces]).max())  # which keeps a NaN


@functools.lru_cache(maxsize=1)
def _operands(shape: Shape) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """With uneven routing, and the weight stored as models store it."""
    is_quantized, device = shape.precision in FORMATS, "cuda" if current_gpu() else "cpu"
    dtype = torch.bfloat16 if is_quantized else getattr(torch, shape.precision)
    torch.manual_seed(0)
    popularity = (0.5 * torch.randn(shape.experts)).exp()
    offs = (popularity.cumsum(0) / popularity.sum() * shape.rows).int().clamp(max=shape.rows)
    offs[-1] = shape.rows
    x, stored, grad = (
        torch.randn(size, device=device, dtype=dtype)
        for size in (
            (shape.rows, shape.k),
            (shape.experts, shape.n, shape.k),
            (shape.rows, shape.n),
        )
    )
    weight = stored.mul_(0.02).mT
    weight = compat.quantize(weight, shape.precision) if is_quantized else weight.requires_grad_()
    return x.requires_grad_(), weight, offs.to(device), grad


def _milliseconds(function: Callable[[], object]) -> float:
    timer = Timer("function()", globals={"function": function}, num_threads=torch.get_num_threads())
    return 1e3 * timer.blocked_autorange(min_run_time=_SECONDS).median
