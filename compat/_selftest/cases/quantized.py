"""Every backend and format, against float64 on the dequantized operands."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

import compat
from compat._backends.kernels.configs import MANY_ROWS
from compat._backends.problem import gpu_of
from compat._quant.formats import WEIGHT_FORMATS
from compat._selftest.cases.grouped_gemm import (
    GRADIENTS,
    Operands,
    ends_of,
    random_gradient,
    reference,
)
from compat._selftest.suite import (
    TOLERANCES,
    Suite,
    assert_close,
    assert_within,
    error,
    expect,
    skip_if,
)

FORMATS = tuple(WEIGHT_FORMATS)
GROUPS = [0, 1, 13, 0, 51]


def uneven(*shape: int, device: str = "cpu", dtype: torch.dtype = torch.bfloat16) -> Tensor:
    """`[E,K,N]` in which each expert, column and block has a magnitude of its own."""
    groups, k, n = shape
    powers = 3 * torch.rand(groups, 1, 1) + 2 * torch.rand(groups, 1, n)
    powers = powers + 3 * torch.rand(groups, -(-k // 16), n).repeat_interleave(16, 1)[:, :k]
    return (torch.randn(shape, device=device) * (powers.to(device) - 8).exp2()).to(dtype)


def values(weight: Tensor) -> Tensor:
    return compat.dequantize(weight, dtype=torch.float64)


class Runner(NamedTuple):
    backend: str
    device: str
    dtype: torch.dtype
    format: str

    def __call__(
        self, x: Tensor, weight: Tensor, offs: Tensor, bias: Tensor | None = None
    ) -> Tensor:
        return compat.grouped_mm(x, weight, offs, bias=bias, backend=self.backend)

    def operands(
        self,
        sizes: Sequence[int] = GROUPS,
        k: int = 160,
        n: int = 48,
        *,
        unused: int = 0,
        bias: bool = True,
    ) -> Operands:
        """Rows in no group are NaN, which must spread nowhere."""
        torch.manual_seed(0)
        like: dict[str, Any] = {"device": self.device, "dtype": self.dtype}
        x = uneven(1, k, sum(sizes) + unused, **like)[0].T.contiguous() * 4
        x[sum(sizes) :] = torch.nan
        weight = compat.quantize(uneven(len(sizes), k, n, **like), self.format)
        biases = torch.randn(len(sizes), n, **like).requires_grad_() if bias else None
        return x.requires_grad_(), weight, ends_of(sizes, self.device), biases

    def as_gemm_input(self, x: Tensor, weight: Any, offs: Tensor) -> Tensor:
        """x's values once the backend has quantized it, if it does."""
        backend = compat.explain_grouped_mm(x, weight, offs, backend=self.backend).backend
        format = WEIGHT_FORMATS[self.format]
        has_units = format.has_matrix_units(gpu_of(x))
        if backend == "torch" or (backend == "triton" and not has_units) or weight._k_last:
            return x.double()
        if backend != "triton" and self.format == "nvfp4":  # TE's second scale is a group's
            groups = (x[a:b].T[None] for a, b in pairwise([0, *offs.tolist(), len(x)]))
            return torch.cat([values(compat.quantize(rows, "nvfp4"))[0].T for rows in groups])
        return values(compat.quantize(x[:, :, None], format.x_format or self.format))[:, :, 0]

    def check(
        self,
        x: Tensor,
        weight: Tensor,
        offs: Tensor,
        bias: Tensor | None,
        function: Callable[..., Tensor] | None = None,
    ) -> None:
        """Check the result and the gradients, which pass straight through x's quantization."""
        out = (function or self)(x, weight, offs, bias)
        grad = random_gradient(out, offs)
        given = [x] if bias is None else [x, bias]
        exact = [self.as_gemm_input(x.detach(), weight, offs), *(b.double() for b in given[1:])]
        exact = [tensor.detach().requires_grad_() for tensor in exact]
        expected = reference(exact[0], values(weight), offs, *exact[1:])
        expect(out.dtype == x.dtype and out.is_contiguous(), "the result is not laid out like x")
        # Hopper sums FP8 products in about 14 bits.
        tolerance = max(TOLERANCES[x.dtype], 4e-3 if x.is_cuda and self.format == "fp8" else 0)
        assert_close(out, expected, tolerance)
        grads = torch.autograd.grad(out, given, grad)
        seen = self.as_gemm_input(grad, weight.mT, offs), grad.double()
        for name, ours, wrt, exact_grad in zip(GRADIENTS[::2], grads, exact, seen, strict=False):
            (theirs,) = torch.autograd.grad(expected, wrt, exact_grad, retain_graph=True)
            assert_close(ours, theirs, tolerance, name)


QUANTIZED = Suite()


@QUANTIZED.case()
def a_weight_keeps_its_values(run: Runner) -> None:
    torch.manual_seed(0)
    weight = uneven(3, 160, 48, device=run.device)
    rounding = error(values(compat.quantize(weight, run.format)), weight)
    has_nibbles = WEIGHT_FORMATS[run.format].elements_per_byte == 2
    assert_within({"the weight": rounding}, 0.14 if has_nibbles else 0.035)


@QUANTIZED.case(size=[(160, 416), (416, 160), (7, 5), (40, 72)])
def small_sizes(run: Runner, size: tuple[int, int]) -> None:
    run.check(*run.operands(GROUPS, *size, unused=3))


@QUANTIZED.case(
    rows={"few rows": GROUPS, "more rows": [300, 0, 51, 1, 513], "many rows": [1100, 0, 113]},
    size=[(2880, 2880), (2688, 1856), (1856, 2688)],
)
def real_sizes(run: Runner, rows: list[int], size: tuple[int, int]) -> None:
    skip_if(run.device == "cpu", "it takes minutes on a CPU")
    run.check(*run.operands(rows, *size))


@QUANTIZED.case()
def groups_of_several_tiles_twice_and_with_no_bias(run: Runner) -> None:
    for sizes in ([150, 0, 70], [1, 219, 0]):  # the second repeats the first one's launch
        run.check(*run.operands(sizes, 48, 32, bias=False))


@QUANTIZED.case()
def groups_large_enough_to_decode_the_weight_first(run: Runner) -> None:
    run.check(*run.operands([MANY_ROWS * 2 - 13, 13], 40, 24, unused=3))


@QUANTIZED.case(
    shape={
        "no rows": ([0, 0], 32, 16),
        "no groups": ([], 32, 16),
        "no inputs": ([3, 2], 0, 16),
        "no outputs": ([3, 2], 32, 0),
    }
)
def nothing_to_multiply(run: Runner, shape: tuple[list[int], int, int]) -> None:
    x, weight, offs, _ = run.operands(*shape, unused=2, bias=False)
    out = run(x, weight, offs)
    (grad,) = torch.autograd.grad(out, x, torch.ones_like(out))
    expect(out.shape == (len(x), shape[2]), f"the result has {out.shape}")
    expect(not (out.any() or grad.any()), "the result or its gradient is not zero")


@QUANTIZED.case()
def a_weight_that_is_blocked_along_its_outputs(run: Runner) -> None:
    x, _, offs, bias = run.operands([5, 20], 48, 64)
    run.check(x, run.operands([5, 20], 64, 48)[1].mT, offs, bias)


@QUANTIZED.case()
def strided_rows_and_offsets_on_the_cpu(run: Runner) -> None:
    x, weight, offs, bias = run.operands([5, 20], 48, 64)
    run.check(x.detach().T.contiguous().T.requires_grad_(), weight, offs.cpu().long(), bias)


@QUANTIZED.case()
def what_is_not_finite_reaches_only_its_own_row_or_column(run: Runner) -> None:
    x, weight, offs, _ = run.operands([5, 20], 64, 32, bias=False)
    x, corrupted = x.detach(), values(weight).to(x.dtype)
    x[2, 40], x[3, 1], x[4] = torch.inf, torch.nan, 0
    corrupted[1, 3, 7], corrupted[1, 50, 9] = torch.inf, torch.nan
    out = run(x, compat.quantize(corrupted, run.format), offs)
    expected = torch.ones_like(out, dtype=torch.bool)
    expected[2:4] = expected[5:, 7] = expected[5:, 9] = False
    if WEIGHT_FORMATS[run.format].tile_rows > 1:  # all these columns share a scale
        expected[5:] = False
    expect(torch.equal(out.isfinite(), expected), "it spread further, or was lost")
    expect(not out[4].any(), "a row of zeros did not give zeros")
