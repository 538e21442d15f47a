"""What is not finite stays with its own tokens and experts, and no token is left out."""

import functools
from dataclasses import replace

import pytest
import torch

from compat._backends.activations import Activation
from compat._backends.moe.block import run_block
from compat._backends.moe.operands import Experts, Projection
from compat._selftest.cases.expert_block import Case, in_float64, with_gradients
from compat._selftest.suite import error
from tests.grouped_gemm.split_k import COUNTS, pose_as_faulty

pytestmark = pytest.mark.filterwarnings("ignore:invalid value")  # from Triton's interpreter
CASE = Case(tokens=4, top_k=2, hidden=32, inner=16, up_rank=16, down_rank=16, has_bias=True)
# Only the last token meets the last expert, and it meets no other.
TOPK_IDS = torch.tensor([[0, 1], [1, 2], [2, -1], [3, 4]])


def step(run, tensors):
    return with_gradients(CASE.block(tensors, TOPK_IDS.to(run.device), run.backend), tensors)


@functools.cache
def clean_step(run):
    return step(run, CASE.tensors(run.device, run.dtype))


def test_a_nan_weight_on_an_unused_index_changes_nothing(run):
    tensors = CASE.tensors(run.device, run.dtype)
    expected = clean_step(run)
    tensors["topk_weights"].data[2:, 1] = torch.nan
    for name, actual in step(run, tensors).items():
        assert torch.equal(actual, expected[name]), name


@pytest.mark.parametrize("corrupted", ["down_bias", "up_bias", "topk_weights"])
def test_an_infinity_stays_with_its_own_token_and_expert(run, corrupted):
    tensors = CASE.tensors(run.device, run.dtype)
    expected = clean_step(run)
    tensors[corrupted].data[3].view(-1)[0] = torch.inf
    actual = step(run, tensors)
    assert not actual["out"][3].isfinite().all()
    for name in expected:
        assert torch.equal(actual[name][:3], expected[name][:3]), name
    assert actual["topk_weights"][3, 1] == 0


def test_a_nan_gradient_stays_with_its_own_token_and_expert(run):
    tensors = CASE.tensors(run.device, run.dtype)
    out = CASE.block(tensors, TOPK_IDS.to(run.device), run.backend)
    grad = torch.ones_like(out)
    grad[3] = torch.nan
    for gradient in torch.autograd.grad(out, list(tensors.values()), grad):
        assert gradient[:3].isfinite().all()


def test_an_unused_index_does_not_meet_the_last_experts_norm():
    tensors = CASE.tensors("cpu", torch.float32)
    gains = torch.tensor([[1.0], [1.0], [1.0], [torch.inf]])
    up, down = Projection(tensors["up"]), Projection(tensors["down"])
    experts = Experts(
        up, Activation("silu", "halves"), down, False, lambda rows, ids: rows * gains[ids]
    )
    out = run_block(tensors["x"], TOPK_IDS, tensors["topk_weights"], experts, "torch")
    assert out.isfinite().all(1).tolist() == [True, True, True, False]


def tokens_lost(backend, device, dtype, counts):
    """Each count and parameter whose gradient from the last token alone is not that token's."""
    case = replace(CASE, tokens=max(counts), top_k=1, experts=2, hidden=64, inner=64)
    tensors = case.tensors(device, dtype)
    names = [name for name in tensors if name not in ("x", "topk_weights")]
    topk_ids = torch.zeros(case.tokens, 1, dtype=torch.int64, device=device)

    def last(tensors, count):
        return tensors | {
            name: tensors[name][-count:].detach().clone() for name in ("x", "topk_weights")
        }

    def gradients(out, tensors):
        return torch.autograd.grad(out[-1].sum(), [tensors[name] for name in names])

    exact = in_float64(last(tensors, 1))
    expected = gradients(case.reference(exact, topk_ids[:1]), exact)
    lost = []
    for count in counts:
        actual = gradients(case.block(last(tensors, count), topk_ids[:count], backend), tensors)
        pairs = zip(names, actual, expected, strict=True)
        lost += [(count, name) for name, ours, theirs in pairs if not error(ours, theirs) < 0.1]
    return lost


def test_the_last_token_reaches_every_gradient_on_a_model_of_faulty_cublas(monkeypatch):
    pose_as_faulty(monkeypatch)
    assert not tokens_lost("torch", "cpu", torch.float32, [513, 8193])


@pytest.mark.gpu
@pytest.mark.parametrize(
    "run", ["cuda-auto", "cuda-torch", "cuda-cublaslt", "cuda-hipblaslt"], indirect=True
)
def test_on_a_gpu_the_last_token_reaches_every_gradient(run):
    # In FP16 the torch backend loops over cuBLAS, and in BF16 it has a kernel of its own.
    for dtype in (run.dtype, torch.float16) if run.backend == "torch" else (run.dtype,):
        assert not tokens_lost(run.backend, "cuda", dtype, COUNTS)
