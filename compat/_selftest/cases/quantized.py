"""Every backend and format against float64 on the dequantized operands."""

import torch

import compat
from compat._selftest.fixtures.quantized import GROUPS, Runner, uneven, values
from compat._selftest.suite import Suite, assert_within, error, expect, skip_if

QUANTIZED = Suite()


@QUANTIZED.case()
def a_weight_keeps_its_values(run: Runner) -> None:
    torch.manual_seed(0)
    weight = uneven(3, 160, 48, device=run.device)
    rounding = error(values(compat.quantize(weight, run.format)), weight)
    assert_within({"the weight": rounding}, 0.11 if run.format == "nvfp4" else 0.035)


@QUANTIZED.case(size=[(160, 416), (416, 160), (7, 5), (40, 72)])
def small_sizes(run: Runner, size: tuple[int, int]) -> None:
    run.check(*run.operands(GROUPS, *size, unused=3))


@QUANTIZED.case(
    rows={"few rows": GROUPS, "many rows": [300, 0, 51, 1, 513]},
    size=[(2880, 2880), (2688, 1856), (1856, 2688)],
)
def real_sizes(run: Runner, rows: list[int], size: tuple[int, int]) -> None:
    skip_if(run.device == "cpu", "it takes minutes on a CPU")
    run.check(*run.operands(rows, *size))


@QUANTIZED.case()
def groups_of_several_tiles_twice_and_with_no_bias(run: Runner) -> None:
    for sizes in ([150, 0, 70], [1, 219, 0]):  # the second repeats the first one's launch
        run.check(*run.operands(sizes, 48, 32, bias=False))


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
    expect(torch.equal(out.isfinite(), expected), "it spread further, or was lost")
    expect(not out[4].any(), "a row of zeros did not give zeros")
