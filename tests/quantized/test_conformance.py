"""Every backend and format against float64 on the dequantised operands."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import compat
from tests.grouped_gemm.cases import assert_close
from tests.quantized.cases import GROUPS, values


@pytest.mark.parametrize(("k", "n"), [(160, 416), (416, 160), (7, 5), (40, 72)])
def test_small_sizes(run, k, n):
    run.check(*run.operands(GROUPS, k, n, unused=3))


@pytest.mark.parametrize("sizes", [GROUPS, [300, 0, 51, 1, 513]], ids=["few", "many"])
@pytest.mark.parametrize(("k", "n"), [(2880, 2880), (2688, 1856), (1856, 2688)])
def test_real_sizes(run, sizes, k, n):
    if run.device == "cpu":
        pytest.skip("takes minutes")
    run.check(*run.operands(sizes, k, n))


def test_groups_of_several_tiles_twice_and_with_no_bias(run):
    for sizes in ([150, 0, 70], [1, 219, 0]):  # the second repeats the first one's launch
        run.check(*run.operands(sizes, 48, 32, bias=False))


@pytest.mark.parametrize(
    ("sizes", "k", "n"), [([0, 0], 32, 16), ([], 32, 16), ([3, 2], 0, 16), ([3, 2], 32, 0)]
)
def test_nothing_to_multiply(run, sizes, k, n):
    x, weight, offs, _ = run.operands(sizes, k, n, unused=2, bias=False)
    out = run(x, weight, offs)
    (grad,) = torch.autograd.grad(out, x, torch.ones_like(out))
    assert (out.shape, out.any(), grad.any()) == ((len(x), n), False, False)


def test_a_weight_that_is_blocked_along_its_outputs(run):
    x, *_, offs, bias = run.operands([5, 20], 48, 64)
    run.check(x, run.operands([5, 20], 64, 48)[1].mT, offs, bias)


def test_strided_rows_and_offsets_on_the_cpu(run):
    x, weight, offs, bias = run.operands([5, 20], 48, 64)
    run.check(x.detach().T.contiguous().T.requires_grad_(), weight, offs.cpu().long(), bias)


def test_what_is_not_finite_reaches_only_its_own_row_or_column(run):
    x, weight, offs, _ = run.operands([5, 20], 64, 32, bias=False)
    x, spoilt = x.detach(), values(weight).to(x.dtype)
    x[2, 40], x[3, 1], x[4] = torch.inf, torch.nan, 0
    spoilt[1, 3, 7], spoilt[1, 50, 9] = torch.inf, torch.nan
    out = run(x, compat.quantize(spoilt, run.format), offs)
    expected = torch.ones_like(out, dtype=torch.bool)
    expected[2:4] = expected[5:, 7] = expected[5:, 9] = False
    assert torch.equal(out.isfinite(), expected)
    assert not out[4].any()


def test_under_a_mode_it_runs_as_an_operator(run):
    def counted(*operands):
        with FlopCounterMode(display=False):
            return run(*operands)

    run.check(*run.operands([5, 20], 48, 64), function=counted)


def test_the_gradient_has_a_gradient(run):
    x, weight, offs, _ = run.operands([5, 20], 48, 64, bias=False)
    grad = torch.randn(25, 64).to(x).requires_grad_()
    (first,) = torch.autograd.grad(run(x, weight, offs), x, grad, create_graph=True)
    (second,) = torch.autograd.grad(first, grad, x.detach())
    assert_close(second, run(x, weight, offs).double())


def test_the_weights_dtype_need_not_be_the_inputs(run):
    x, weight, offs, _ = run.operands([5, 20], 48, 64, bias=False)
    with torch.autocast(run.device, run.dtype):
        assert torch.equal(run(x.float(), weight.float(), offs), run(x, weight, offs))
