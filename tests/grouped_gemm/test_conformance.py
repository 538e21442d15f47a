"""One contract for every backend."""

import gc

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

import compat
from compat._selftest.cases.grouped_gemm import GEMMS, UNEVEN, assert_conforms, reference
from compat._selftest.suite import TOLERANCES, assert_close

pytestmark = pytest.mark.filterwarnings("ignore:.*deterministic", "ignore::RuntimeWarning")


@pytest.mark.parametrize("case", GEMMS)
def test_the_selftests_cases(run, case):
    GEMMS[case](run)


@pytest.mark.parametrize("run", ["cpu-triton"], indirect=True)
def test_a_small_gemm_on_the_kernels(run):
    assert_conforms(run, *run.operands([13, 0, 70], unused=2))


def test_no_groups(run):
    x, weight, offs, bias = run.operands([], unused=3)
    out = run(x, weight, offs, bias)
    x_grad, weight_grad = torch.autograd.grad(out, [x, weight], torch.ones_like(out))
    assert (out.shape, weight_grad.shape) == ((3, 48), weight.shape)
    assert not out.any()
    assert not x_grad.any()


@pytest.mark.parametrize(("sizes", "n"), [([1], 3), (UNEVEN, 48)])
def test_the_result_can_be_changed_in_place(run, sizes, n):
    assert_conforms(lambda *operands: run(*operands).mul_(1), *run.operands(sizes, n=n))


def test_no_operand_is_kept_alive(run):
    operands = run.operands([6, 11], 40, 56)
    assert_conforms(run, *operands)
    storages = [StorageWeakRef(tensor.untyped_storage()) for tensor in operands]
    del operands
    gc.collect()
    assert all(storage.expired() for storage in storages)


@settings(max_examples=10, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    sizes=st.lists(st.sampled_from([0, 1, 31, 63, 64, 65, 127, 129, 257]), min_size=1, max_size=6),
    unused=st.sampled_from([0, 1, 140]),
    k=st.sampled_from([16, 48, 272]),
    n=st.sampled_from([16, 48, 304]),
)
def test_random_groups(run, sizes, unused, k, n):
    assert_conforms(run, *run.operands(sizes, k, n, unused=unused, bias=False))


def test_autocast(run):
    x, weight, offs, bias = run.operands(UNEVEN, dtype=torch.float32)

    def under_autocast(*operands):
        with torch.autocast(run.device, run.dtype):
            out = run(*operands)
        assert out.dtype == run.dtype
        return out

    assert_conforms(under_autocast, x, weight, offs, bias, 2 * TOLERANCES[run.dtype])


class OpRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "compat":
            self.names.append(op.name())
        return op(*args, **(kwargs or {}))


@pytest.mark.parametrize(("frozen", "op"), [(0, "grouped_outer"), (1, "grouped_mm")])
def test_a_frozen_operand_costs_no_gemm_and_no_memory(run, frozen, op):
    operands = run.operands(UNEVEN, bias=False)
    operands[frozen].requires_grad_(False)
    assert_conforms(run, *operands)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        out = run(*operands)
    assert [t.shape for t in saved if t.is_floating_point()] == [operands[frozen].shape]
    with OpRecorder() as ops:
        out.backward(torch.ones_like(out))
    assert ops.names == [f"compat::{op}"]


def test_second_derivatives(run):
    def penalty_grads(function, x, weight):
        out = function(x, weight, offs)
        grads = torch.autograd.grad(out, [x, weight], out, create_graph=True)
        return torch.autograd.grad(grads, [x, weight], [torch.ones_like(g) / 64 for g in grads])

    x, weight, offs, _ = run.operands([13, 0, 20])
    exact = [tensor.detach().double().requires_grad_() for tensor in (x, weight)]
    pairs = zip(penalty_grads(run, x, weight), penalty_grads(reference, *exact), strict=True)
    for actual, expected in pairs:
        assert_close(actual, expected, 3 * TOLERANCES[run.dtype])


def test_compiles_as_one_graph_for_any_number_of_rows(run):
    torch.compiler.reset()
    compiler = "inductor" if run.device == "cuda" else "aot_eager"
    backend = run.backend

    @torch.compile(fullgraph=True, dynamic=True, backend=compiler)
    def compiled(x, weight, offs, bias):
        return compat.grouped_mm(x, weight, offs, bias=bias, backend=backend) * 1

    assert_conforms(compiled, *run.operands(UNEVEN, transposed=True))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_conforms(compiled, *run.operands([3, 9, 0, 0, 70], unused=5, transposed=True))


@pytest.mark.parametrize(
    ("ends", "fault"),
    [([9, 4, 30], r"offs\[1\] is 4, below 9"), ([-1, 4, 30], "below 0"), ([9, 20, 31], "30 rows")],
)
def test_bad_offsets_on_the_host_are_refused(run, ends, fault):
    x, weight, _, _ = run.operands([10, 10, 10])
    with pytest.raises(ValueError, match=fault):
        run(x, weight, torch.tensor(ends))


@pytest.mark.parametrize("counts", [[9, -5, 26], [10, 10, 11]], ids=str)
def test_bad_counts_on_the_host_are_refused(run, counts):
    x, weight, _, _ = run.operands([10, 10, 10])
    with pytest.raises(ValueError, match="No count may be negative"):
        compat.grouped_mm(x, weight, counts=counts, backend=run.backend)
