"""The block on each backend, fused or not, against float64."""

import functools
from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

import compat
from compat._selftest.cases.expert_block import Case, with_gradients
from compat._selftest.cases.experts import EVERYTHING, EXPERTS
from compat._selftest.suite import error

LORA = {"up_rank": 16, "down_rank": 16}


@pytest.mark.parametrize("case", EXPERTS)
def test_the_selftests_cases(run, case):
    EXPERTS[case](run)


@pytest.mark.slow
@pytest.mark.parametrize("run", ["cpu-triton/sm_90"], indirect=True)
@pytest.mark.parametrize("case", [c for c in EXPERTS if c.startswith(("lora_and", "weights_as"))])
def test_hoppers_loaders_in_the_interpreter(run, case):
    EXPERTS[case](run)


@pytest.mark.parametrize("run", ["cpu-triton"], indirect=True)
def test_a_small_block_on_the_kernels(run):
    run.check(replace(EVERYTHING, tokens=4, top_k=2, experts=2, hidden=16, inner=16))


def test_a_gemm_in_several_launches(run, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setattr("compat._backends.kernels.scheduler._K_PER_LAUNCH", 1)
    run.check(Case(**LORA, tokens=40_001 if run.device == "cuda" else 131))


@pytest.mark.parametrize(("up", "down"), [(1, 0), (0, 3), (24, 80)])
def test_any_rank(run, up, down):
    run.check(Case(up_rank=up, down_rank=down))


@settings(max_examples=3, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.sampled_from([-1, 0, 2, 3, 4, 2**40]), min_size=30, max_size=30))
def test_placeholders_and_repeats(run, chosen):
    case = Case(tokens=10, **LORA)
    topk_ids = torch.tensor(chosen, device=run.device).view(10, 3)
    run.check(case, run.operands(case)[0], topk_ids)


@pytest.mark.parametrize(
    "trainable", ["x", "topk_weights", "up_a down_b", "up_b down_a", "up_bias down"]
)
def test_only_what_trains_gets_a_gradient(run, trainable):
    tensors, topk_ids = run.operands(EVERYTHING)
    for name, tensor in tensors.items():
        tensor.requires_grad_(name in trainable.split())
    run.check(EVERYTHING, tensors, topk_ids)


def test_strided_operands_and_other_dtypes(run):
    case = Case(**LORA)
    tensors, topk_ids = run.operands(case)
    for name in ("x", "topk_weights", "up_a", "up_b"):
        tensors[name] = tensors[name].detach().float().requires_grad_()
    for name in ("x", "topk_weights", "down"):
        tensors[name] = tensors[name].detach().mT.contiguous().mT.requires_grad_()
    run.check(case, tensors, topk_ids.int().T.contiguous().T)
    case.block(tensors, topk_ids, run.backend).sum().backward()  # a gradient with strides of zero
    assert tensors["x"].grad.isfinite().all()


def test_autocast(run):
    case = Case(**LORA, has_bias=True)
    tensors, topk_ids = case.tensors(run.device, torch.float32), case.topk_ids(run.device)
    block = torch.autocast(run.device, run.dtype)(
        functools.partial(case.block, backend=run.backend)
    )
    run.check(case, tensors, topk_ids, block)


def test_a_hook_that_hands_saved_tensors_back_in_another_layout(run):
    def restrided(saved):
        return saved.detach().mT.contiguous().mT if saved.ndim == 2 else saved.detach()

    with torch.autograd.graph.saved_tensors_hooks(restrided, lambda saved: saved):
        run.check(Case(**LORA))


@pytest.mark.parametrize(
    "case", [pytest.param(Case(), marks=pytest.mark.slow), EVERYTHING], ids=["plain", "everything"]
)
def test_compiled_whole_for_any_number_of_tokens(run, case):
    torch.compiler.reset()
    block = functools.partial(case.block, backend=run.backend)
    compiled = torch.compile(block, fullgraph=True, backend="aot_eager")
    for tokens in (70, 9):
        sized = Case(**vars(case) | {"tokens": tokens})
        run.check(sized, *run.operands(sized), compiled)


def test_the_full_update_is_never_formed_nor_a_frozen_weight_s_gradient(run):
    case, sizes = Case(**LORA, tokens=4), set()
    tensors, topk_ids = run.operands(case)

    class Sizes(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            if not func.is_view:
                leaves = torch.utils._pytree.tree_leaves(result)
                sizes.update(leaf.numel() for leaf in leaves if torch.is_tensor(leaf))
            return result

    tensors["up"].requires_grad_(False), tensors["down"].requires_grad_(False)
    with Sizes():
        with_gradients(case.block(tensors, topk_ids, run.backend), tensors)
    assert max(sizes) < tensors["down"].numel()


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda t, i: ({"x": t["x"][:, :-1]}, i), ValueError, r"\[tokens, 80\]"),
        (lambda t, i: ({"topk_weights": t["topk_weights"][1:]}, i), ValueError, "top_k"),
        (lambda t, i: ({}, i.float()), TypeError, "int32 or int64"),
        (lambda t, i: ({"x": t["x"].long()}, i), TypeError, "floating-point"),
        (lambda t, i: ({}, i.to("meta")), ValueError, "one device"),
    ],
)
def test_bad_input(change, error, message):
    tensors = Case().tensors("cpu", torch.float32)
    changed, topk_ids = change(tensors, Case().topk_ids("cpu"))
    with pytest.raises(error, match=message):
        Case().block(tensors | changed, topk_ids, "auto")


@pytest.mark.parametrize("traced", ["forward", "backward"])
@pytest.mark.parametrize("is_sorted", [False, True])
def test_one_pass_alone_under_a_dispatch_mode(run, traced, is_sorted):
    """As under selective checkpointing, or a FLOP counter."""
    torch.manual_seed(0)
    sizes = ((8, 16), (2, 16, 32), (2, 16, 16))
    x, *weights = inputs = [
        torch.randn(size).to(run.device, run.dtype).requires_grad_() for size in sizes
    ]
    ids, offs = (
        torch.arange(8, device=run.device)[:, None] % 2,
        torch.tensor([3, 8], device=run.device),
    )

    def gradients(traced):
        with FlopCounterMode(display=False) if traced == "forward" else nullcontext():
            if is_sorted:
                out = compat.grouped_mlp(x, *weights, offs, backend=run.backend)
            else:
                out = compat.moe_mlp(x, *weights, ids, ids + 0.5, backend=run.backend)
        with FlopCounterMode(display=False) if traced == "backward" else nullcontext():
            return torch.autograd.grad(out.sum(), inputs)

    assert max(map(error, gradients(traced), gradients(None))) < 0.02


def test_a_gradient_has_its_parameters_strides_as_the_traced_operator_says(run):
    case = replace(EVERYTHING, tokens=4, top_k=2, experts=2, hidden=16, inner=16)
    tensors, topk_ids = run.operands(case)
    for name in ("up_bias", "up_a", "down"):
        tensors[name] = tensors[name].detach().mT.contiguous().mT.requires_grad_()
    results = run.check(case, tensors, topk_ids)
    if run.backend == "triton":
        assert all(results[name].stride() == tensor.stride() for name, tensor in tensors.items())
