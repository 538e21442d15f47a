"""Operands for the conformance suite, and the float64 reference that judges every backend."""

from typing import NamedTuple

import torch

import compat

# For the norm of the error: twice one rounding of the result.
TOLERANCES = {torch.bfloat16: 5e-3, torch.float16: 1e-3, torch.float32: 1e-5, torch.float64: 1e-12}


class Runner(NamedTuple):
    backend: str
    device: str
    dtype: torch.dtype  # the 16-bit type to use where the case is not about dtypes

    def __call__(self, x, weight, offs, bias=None):
        return compat.grouped_mm(x, weight, offs, bias=bias, backend=self.backend)

    def operands(self, sizes, k=64, n=48, *, unused=0, dtype=None, transposed=False, bias=True):
        """x, weight, offs and bias. Rows in no group are NaN, which must spread nowhere."""

        def random(*shape):
            return torch.randn(shape, device=self.device).to(dtype or self.dtype)

        torch.manual_seed(0)
        x = random(sum(sizes) + unused, k)
        x[sum(sizes) :] = torch.nan
        weight = random(len(sizes), n, k).mT if transposed else random(len(sizes), k, n)
        offs = torch.tensor(sizes, device=self.device, dtype=torch.int32).cumsum(0).int()
        bias = random(len(sizes), n).requires_grad_() if bias else None
        return x.requires_grad_(), weight.requires_grad_(), offs, bias


def reference(x, weight, offs, bias=None):
    ends = offs.tolist()
    pieces = [
        x[start:end] @ weight[group] + (0 if bias is None else bias[group])
        for group, (start, end) in enumerate(zip([0, *ends], ends, strict=False))
    ]
    return torch.cat([*pieces, x.new_zeros(len(x) - max(ends, default=0), weight.shape[2])])


def assert_close(actual, expected, tolerance=None):
    tolerance = tolerance or TOLERANCES[actual.dtype]
    assert actual.shape == expected.shape
    error = actual.double() - expected
    assert error.norm() <= tolerance * expected.norm()
    if error.numel():
        assert error.abs().max() <= 2 * tolerance * expected.abs().max()
    assert not actual[expected == 0].any(), "what must be zero is not"


def assert_conforms(function, x, weight, offs, bias, tolerance=None):
    """The result, and the gradient of each operand that has one."""
    out = function(x, weight, offs, bias)
    grad = torch.randn_like(out)
    grad[max(offs.tolist(), default=0) :] = torch.nan
    operands = [x, weight, bias]
    exact = [None if each is None else each.detach().double().requires_grad_() for each in operands]
    expected = reference(exact[0], exact[1], offs, exact[2])
    assert out.is_contiguous()
    assert_close(out, expected, tolerance)

    wanted = [at for at, each in enumerate(operands) if each is not None and each.requires_grad]
    grads = torch.autograd.grad(out, [operands[at] for at in wanted], grad)
    exact_grads = torch.autograd.grad(expected, [exact[at] for at in wanted], grad.double())
    for at, actual, exact_grad in zip(wanted, grads, exact_grads, strict=True):
        assert actual.dtype == operands[at].dtype
        assert_close(actual, exact_grad, tolerance)
    return grads
