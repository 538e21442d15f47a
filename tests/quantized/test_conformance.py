"""Every backend and format against float64 on the dequantized operands."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from compat._selftest.cases.experts import QUANTIZED_EXPERTS
from compat._selftest.cases.quantized import QUANTIZED
from compat._selftest.suite import assert_close

CASES = QUANTIZED | QUANTIZED_EXPERTS


@pytest.mark.parametrize("case", CASES)
def test_the_selftests_cases(run, case):
    CASES[case](run)


@pytest.mark.parametrize("run", ["cpu-triton"], indirect=True)
def test_a_small_gemm_on_the_kernels(run):
    run.check(*run.operands([5, 20], 48, 64))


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
