"""Operands with quantised weights, and their products in float64."""

from itertools import pairwise
from typing import NamedTuple

import torch

import compat
from compat._backends.grouped_gemm.backend import Problem
from compat._registry.kernel_support import has_matrix_units_for
from tests.grouped_gemm.cases import TOLERANCES, assert_close, reference

FORMATS = ("fp8", "mxfp8", "nvfp4")
GROUPS = [0, 1, 13, 0, 51]


def uneven(*shape, device="cpu", dtype=torch.bfloat16):
    """`[E,K,N]` in which each expert, column and block has a magnitude of its own."""
    groups, k, n = shape
    powers = 3 * torch.rand(groups, 1, 1) + 2 * torch.rand(groups, 1, n)
    powers = powers + 3 * torch.rand(groups, -(-k // 16), n).repeat_interleave(16, 1)[:, :k]
    return (torch.randn(shape, device=device) * 2 ** (powers.to(device) - 8)).to(dtype)


def values(weight):
    return compat.dequantize(weight, dtype=torch.float64)


def same_bytes(first, second):
    pairs = zip(first._packed.tensors, second._packed.tensors, strict=True)
    return all(torch.equal(a.cpu().view(torch.uint8), b.cpu().view(torch.uint8)) for a, b in pairs)


class Runner(NamedTuple):
    backend: str
    device: str
    dtype: torch.dtype
    format: str

    def __call__(self, x, weight, offs, bias=None):
        return compat.grouped_mm(x, weight, offs, bias=bias, backend=self.backend)

    def operands(self, sizes=GROUPS, k=160, n=48, *, unused=0, bias=True):
        """Rows in no group are NaN, which must spread nowhere."""
        torch.manual_seed(0)
        like = {"device": self.device, "dtype": self.dtype}
        x = uneven(1, k, sum(sizes) + unused, **like)[0].T.contiguous() * 4
        x[sum(sizes) :] = torch.nan
        weight = compat.quantize(uneven(len(sizes), k, n, **like), self.format)
        offs = torch.tensor(sizes, device=self.device, dtype=torch.int32).cumsum(0).int()
        bias = torch.randn(len(sizes), n, **like).requires_grad_() if bias else None
        return x.requires_grad_(), weight, offs, bias

    def as_multiplied(self, x, weight, offs):
        """x's values once the backend has quantised it, if it does."""
        backend = compat.explain_grouped_mm(x, weight, offs, backend=self.backend).backend
        has_units = has_matrix_units_for(self.format, Problem.of_call(x, weight).gpu)
        if backend == "torch" or (backend == "triton" and not has_units) or weight._k_last:
            return x.double()
        if backend != "triton" and self.format == "nvfp4":  # TE's second scale is a group's
            groups = (x[a:b].T[None] for a, b in pairwise([0, *offs.tolist(), len(x)]))
            return torch.cat([values(compat.quantize(each, "nvfp4"))[0].T for each in groups])
        return values(compat.quantize(x[:, :, None], self.format))[:, :, 0]

    def check(self, x, weight, offs, bias, function=None):
        """The result, and the gradients, which pass straight through any rounding of x."""
        out = (function or self)(x, weight, offs, bias)
        grad = torch.randn_like(out)
        grad[max(offs.tolist(), default=0) :] = torch.nan
        given = [x] if bias is None else [x, bias]
        exact = [self.as_multiplied(x.detach(), weight, offs), *(b.double() for b in given[1:])]
        exact = [each.detach().requires_grad_() for each in exact]
        expected = reference(exact[0], values(weight), offs, *exact[1:])
        assert (out.dtype, out.is_contiguous()) == (x.dtype, True)
        # Hopper sums FP8 products in about 14 bits.
        tolerance = max(TOLERANCES[x.dtype], 4e-3 if x.is_cuda and self.format == "fp8" else 0)
        assert_close(out, expected, tolerance)
        grads = torch.autograd.grad(out, given, grad)
        rounded = self.as_multiplied(grad, weight.mT, offs)
        for ours, wrt, exact_grad in zip(grads, exact, (rounded, grad.double()), strict=False):
            (theirs,) = torch.autograd.grad(expected, wrt, exact_grad, retain_graph=True)
            assert_close(ours, theirs, tolerance)
