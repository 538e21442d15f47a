"""The parts of the contract that only a GPU shows: syncs, graphs, streams and huge operands."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import compat
from compat._backends.grouped_gemm import groups
from compat._backends.grouped_gemm.dispatch import choose
from compat._backends.problem import Problem
from compat._selftest.cases.grouped_gemm import (
    UNEVEN,
    Runner,
    assert_conforms,
    assert_graph_follows_new_offsets,
    reference,
    spread,
    step,
)
from compat._selftest.suite import assert_close

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore:.*deterministic")]
BAD_OFFSETS = [[90, 40, 150], [-7, 40, 150], [50, 100, 2**31 - 1], [2**40, -(2**40), 3]]


@pytest.fixture
def run(run):
    if run.device != "cuda":
        pytest.skip("needs a GPU")
    return run


def syncs(run, x, weight):
    problem = Problem.of(x, len(weight), weight.shape[2])
    return choose(problem, run.backend).syncs(problem)


def test_a_step_syncs_at_most_once_and_only_if_the_backend_says_so(run, recwarn):
    x, weight, offs, bias = run.operands(UNEVEN)
    grad = torch.ones(len(x), 48).to(x)
    step(run, (x, weight, offs, bias), grad)
    torch.cuda.set_sync_debug_mode("warn")
    try:
        step(run, (x, weight, offs, bias), grad)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    count = sum("called a synchronizing" in str(warning.message) for warning in recwarn)
    assert count == syncs(run, x, weight)


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_a_backend_that_syncs_cannot_be_captured(run):
    operands = run.operands(UNEVEN)
    if not syncs(run, *operands[:2]):
        pytest.skip("it does not sync")
    assert_conforms(run, *operands)
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(RuntimeError, match="captured"):
        run(*operands)


def test_auto_leaves_a_syncing_backend_during_a_capture():
    run = Runner("auto", "cuda", torch.float32)
    operands = run.operands([1024, 2048], 1024, 1024)
    assert syncs(run, *operands[:2])
    assert_conforms(run, *operands)
    assert_graph_follows_new_offsets(run, operands)


@pytest.mark.parametrize("is_sequence", [False, True], ids=["stacked", "sequence"])
def test_a_cuda_graph_follows_new_counts(is_sequence):
    run = Runner("auto", "cuda", torch.bfloat16)
    x, weight, _, _ = run.operands(UNEVEN, transposed=True)
    matrices = run.sequence(weight) if is_sequence else [weight]
    counts, grad = torch.tensor(UNEVEN, device="cuda"), torch.randn(len(x), 48).to(x)

    def run_step():
        out = compat.grouped_mm(x, matrices if is_sequence else weight, counts=counts)
        x_grad, *weight_grads = torch.autograd.grad(out, [x, *matrices], grad)
        return out.detach(), x_grad, torch.stack(weight_grads).view(weight.shape)

    run_step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = run_step()
    exact = [tensor.detach().double().requires_grad_() for tensor in (x, weight)]
    for sizes in (UNEVEN[::-1], [0, 130, 0, 7, 64]):
        counts.copy_(torch.tensor(sizes))
        graph.replay()
        out = reference(*exact, counts.cumsum(0))
        expected = [out, *torch.autograd.grad(out, exact, grad.double())]
        for actual, wanted in zip(results, expected, strict=True):
            assert_close(actual, wanted)


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_offsets_on_the_host_cannot_be_captured():
    run = Runner("auto", "cuda", torch.bfloat16)
    x, weight, offs, _ = run.operands(UNEVEN)
    offs = offs.cpu()
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(RuntimeError, match="on the CPU"):
        run(x, weight, offs)


def test_inductors_own_graphs():
    run = Runner("auto", "cuda", torch.bfloat16)
    compiled = torch.compile(
        lambda *operands: run(*operands) * 1, mode="reduce-overhead", fullgraph=True
    )
    for turn in range(4):
        torch.compiler.cudagraph_mark_step_begin()
        assert_conforms(compiled, *run.operands(UNEVEN[turn:] + UNEVEN[:turn]))


def test_as_a_threads_first_cuda_call(run):
    x, weight, offs, _ = run.operands(UNEVEN)
    expected = run(x, weight, offs)
    run(x, weight, offs)  # leaves a block in torch's cache, so that allocating calls no driver
    torch.use_deterministic_algorithms(False)  # its filling of new buffers would be a launch
    with ThreadPoolExecutor() as pool:
        assert torch.equal(pool.submit(run, x, weight, offs).result(), expected)


@pytest.mark.parametrize("ends", BAD_OFFSETS, ids=str)
def test_bad_offsets_on_the_gpu_warn_and_read_nothing_out_of_bounds(run, ends, monkeypatch):
    x, weight, _, bias = (spread(tensor, 0, margin=512) for tensor in run.operands([50, 50, 50]))
    offs, grad = torch.tensor(ends, device="cuda"), spread(torch.ones(150, 48).to(x), 0, margin=512)
    if syncs(run, x, weight):
        with pytest.raises(ValueError, match="each group's end"):
            run(x, weight, offs)
        return
    monkeypatch.setattr(groups, "_checked_shapes", set())
    with pytest.warns(UserWarning, match="each group's end"):
        results = step(run, (x, weight, offs, bias), grad)
    assert all(result.isfinite().all() for result in results)


@pytest.mark.xdist_group("huge")
@pytest.mark.parametrize(
    ("sizes", "k", "n"),
    [
        pytest.param([2**14] * 128 + [300], 1040, 1056, id="activations"),
        pytest.param([16] * 37 + [300], 4096, 14336, id="weights"),
    ],
)
def test_more_than_2_31_elements(run, sizes, k, n):
    def random(*shape):
        return torch.randn(shape, device="cuda", dtype=run.dtype).requires_grad_()

    if torch.cuda.mem_get_info()[0] < 40 * 2**30:
        pytest.skip("needs 40 GiB of free GPU memory")
    x, weight, bias = random(sum(sizes), k), random(len(sizes), n, k).mT, random(len(sizes), n)
    offs, grad = torch.tensor(sizes).cumsum(0).cuda(), random(len(x), n)
    assert max(x[:-300].numel(), weight[:-1].numel()) > 2**31
    results = step(run, (x, weight, offs, bias), grad)

    def last_group(tensor):
        return tensor[-300:] if len(tensor) == len(x) else tensor[-1:]

    exact = [
        last_group(tensor).detach().double().requires_grad_() for tensor in (x, weight, bias, grad)
    ]
    expected = step(reference, (*exact[:2], torch.tensor([300]), exact[2]), exact[3])
    for actual, wanted in zip(results, expected, strict=True):
        assert_close(last_group(actual), wanted)


def test_without_a_c_compiler_auto_leaves_triton(tmp_path):
    code = """
import compat, torch
operands = torch.ones(2, 8).cuda(), torch.ones(1, 8, 8).cuda(), torch.tensor([2]).cuda()
print(compat.grouped_mm(*operands).sum().item(), compat.explain_grouped_mm(*operands))
"""
    environment = os.environ | {"CC": str(tmp_path / "no-cc"), "TRITON_CACHE_DIR": str(tmp_path)}
    output = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
    assert output.startswith("128.0")
    assert "needs a C compiler" in output


def test_the_tma_kernels_are_the_ones_that_run_on_hopper(monkeypatch, new_plans):
    if compat.probe().gpus[0].arch != "sm_90":
        pytest.skip("needs Hopper")
    from compat._backends.kernels import gemm, wgrad

    first_operands = []
    for kernel in (gemm.gemm_kernel, wgrad._wgrad_kernel):
        monkeypatch.setattr(kernel, "pre_run_hooks", [lambda x, *_, **__: first_operands.append(x)])
    run = Runner("auto", "cuda", torch.bfloat16)
    assert_conforms(run, *run.operands(UNEVEN, 2880, 1856))
    assert {type(operand).__name__ for operand in first_operands} == {"TensorDescriptor"}


@pytest.mark.te
def test_te_accepts_the_native_grouped_calls_operands():
    """Where cuBLAS is too old to run the call, TE's C++ must still get as far as saying so."""
    from compat._backends.grouped_gemm.dispatch import BACKENDS

    run = Runner("cublaslt_grouped", "cuda", torch.bfloat16)
    x, weight, offs, _ = run.operands(UNEVEN)
    obstacles = compat.explain_grouped_mm(x, weight, offs).obstacles[run.backend]
    has_call = compat.resolve("general_grouped_gemm_for_grouped_tensor", None)
    if not (has_call and any("needs cuBLAS" in reason for reason in obstacles)):
        pytest.skip("needs a TE that has the call, and a cuBLAS that does not")
    with pytest.raises(RuntimeError, match=r"requires (cuBLAS|Blackwell)"):
        BACKENDS[run.backend].matmul(x, weight, offs, None)
    with pytest.raises(RuntimeError, match=r"requires (cuBLAS|Blackwell)"):
        BACKENDS[run.backend].wgrad(x, x, offs)
