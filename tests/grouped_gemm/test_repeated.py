"""A call like an earlier one skips checks and dispatch, and must give what the first would."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import compat
from compat._backends.grouped_gemm import repeated
from compat._selftest.suite import error
from tests.conftest import HAS_GPU

pytest.importorskip("triton")
K, N = 48, 80


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def weight(request, monkeypatch, new_plans, quick_interpreter, dirty_memory):
    """A weight that one call has been made with."""
    if (request.param == "cuda") != HAS_GPU:
        pytest.skip("Triton either interprets or compiles")
    if not HAS_GPU:  # the interpreter stands in for the GPU
        monkeypatch.setattr(torch.Tensor, "is_cuda", True)
        monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
        monkeypatch.setattr("compat._backends.problem.torch_gpu", lambda index: None)
    torch.manual_seed(0)
    weight = torch.randn(2, N, K, device=request.param).half().mT.requires_grad_()
    ours(*batch(weight, 100), weight)
    assert len(repeated.steps) == 1
    return weight


def batch(weight, rows):
    x = torch.randn(rows, K, device=weight.device).half().requires_grad_()
    return x, torch.tensor([rows // 3, rows - 5], device=weight.device)


def ours(x, offs, weight):
    return compat.grouped_mm(x, weight, offs, backend="triton")


def reference(x, offs, weight):
    first, second, unused = x.double().tensor_split(offs.tolist())
    return torch.cat(
        [first @ weight[0].double(), second @ weight[1].double(), unused[:, :1].expand(-1, N) * 0]
    )


def plainly(gemm, x, offs, weight):
    return gemm(x, offs, weight)


def recomputed(gemm, x, offs, weight):
    return checkpoint(gemm, x, offs, weight, use_reentrant=False)


def saved_in_another_layout(gemm, x, offs, weight):
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.contiguous, lambda saved: saved):
        return gemm(x, offs, weight)


def from_misaligned_rows(gemm, x, offs, weight):
    return gemm(torch.cat([x[:, :1], x], 1)[:, 1:], offs, weight)


def as_a_gradient(gemm, x, offs, weight):
    return torch.autograd.grad(gemm(x, offs, weight).sum() / 8, x, create_graph=True)[0] * x


@pytest.mark.parametrize(
    "how", [plainly, recomputed, saved_in_another_layout, from_misaligned_rows, as_a_gradient]
)
def test_another_number_of_rows(weight, how):
    x, offs = batch(weight, 123)
    assert type(ours(x, offs, weight).grad_fn).__name__ == "_RepeatedBackward"
    results = []
    for gemm in (ours, reference):
        out = how(gemm, x, offs, weight)
        results.append((out, *torch.autograd.grad(out.sum(), (x, weight))))
    assert max(map(error, *results)) < 2e-3


def test_the_wgrad_is_in_the_weights_layout_and_a_frozen_operand_saves_nothing(weight):
    x, offs = batch(weight, 123)
    assert torch.autograd.grad(ours(x, offs, weight).sum(), weight)[0].stride() == weight.stride()
    out = ours(x, offs, weight.detach())
    assert out.grad_fn.saved_tensors[0] is None


def test_what_was_wrong_before_is_still_refused(weight):
    x, offs = batch(weight, 100)
    for arguments in (
        (x.bfloat16(), offs, weight),
        (x[:, 1:], offs, weight),
        (x, offs[1:], weight),
        (x, offs.float(), weight),
        (x[None], offs, weight),
    ):
        with pytest.raises((TypeError, ValueError), match="grouped_mm"):
            ours(*arguments)


def test_a_backend_that_is_registered_later_is_not_passed_over(weight):
    with compat.register_backend("other", torch.mm, torch.mm, prefer=True):
        assert not repeated.steps
