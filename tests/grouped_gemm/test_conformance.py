"""One contract for every backend."""

import gc

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

import compat
from tests.grouped_gemm.cases import TOLERANCES, assert_close, assert_conforms, reference

pytestmark = pytest.mark.filterwarnings("ignore:.*deterministic", "ignore::RuntimeWarning")
UNEVEN = [13, 0, 200, 1, 51]


def skip_if_declined(run, x, weight, offs):
    explanation = compat.explain_grouped_mm(x, weight, offs, backend=run.backend)
    if explanation.backend is None:
        pytest.skip("; ".join(explanation.obstacles[run.backend]))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("transposed", [False, True], ids=["kn", "nk"])
@pytest.mark.parametrize("bias", [False, True], ids=["plain", "bias"])
def test_values_and_gradients(run, dtype, transposed, bias):
    if (run.device, run.backend, dtype) == ("cpu", "triton", torch.bfloat16):
        pytest.skip("Triton's interpreter has no BF16 arithmetic")
    operands = run.operands(UNEVEN, 272, 304, dtype=dtype, transposed=transposed, bias=bias)
    skip_if_declined(run, *operands[:3])
    _, weight_grad, *_ = assert_conforms(run, *operands)
    assert weight_grad.stride() == operands[1].stride()


def test_float32_where_tf32_is_allowed(run):
    operands = run.operands(UNEVEN, dtype=torch.float32)
    torch.set_float32_matmul_precision("high")
    try:
        skip_if_declined(run, *operands[:3])
        assert_conforms(run, *operands, tolerance=2e-3)
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize(
    ("sizes", "unused"),
    [
        pytest.param([0, 0, 70, 0], 0, id="empty first and last groups"),
        pytest.param([0, 0, 0], 0, id="no rows"),
        pytest.param([0, 0, 0], 9, id="no rows in any group"),
        pytest.param([5, 130], 300, id="rows past the last offset"),
        pytest.param([1], 0, id="one row"),
        pytest.param([128, 64, 256], 0, id="whole tiles"),
        pytest.param([2, 0, 1] * 43, 1, id="many groups"),
        pytest.param([2100, 3], 0, id="more than one band"),
    ],
)
def test_group_sizes(run, sizes, unused):
    assert_conforms(run, *run.operands(sizes, unused=unused))


@pytest.mark.parametrize(
    ("k", "n"), [(1, 1), (7, 3), (8, 24), (65, 130), (160, 416), (0, 8), (8, 0)]
)
@pytest.mark.parametrize("transposed", [False, True], ids=["kn", "nk"])
def test_any_size(run, k, n, transposed):
    assert_conforms(run, *run.operands(UNEVEN, k, n, unused=2, transposed=transposed))


def test_no_groups(run):
    x, weight, offs, bias = run.operands([], unused=3)
    out = run(x, weight, offs, bias)
    x_grad, weight_grad = torch.autograd.grad(out, [x, weight], torch.ones_like(out))
    assert (out.shape, weight_grad.shape) == ((3, 48), weight.shape)
    assert not out.any()
    assert not x_grad.any()


def spread(tensor, dim, step=1, margin=0):
    """The same values, as a view into a larger buffer of NaN."""
    shape = list(tensor.shape)
    shape[dim] = shape[dim] * step + 2 * margin
    window = [slice(None)] * tensor.ndim
    window[dim] = slice(margin, shape[dim] - margin, step)
    filler = torch.nan if tensor.is_floating_point() else -1
    view = tensor.new_full(shape, filler)[tuple(window)].copy_(tensor.detach())
    return view.requires_grad_(tensor.requires_grad)


LAYOUTS = {
    "aligned window": lambda tensor: spread(tensor, -1, margin=16),
    "unaligned window": lambda tensor: spread(tensor, -1, margin=1),
    "every other column": lambda tensor: spread(tensor, -1, step=2),
    "every other row": lambda tensor: spread(tensor, 0, step=2),
    "unaligned start": lambda tensor: spread(tensor.flatten(), 0, margin=1).view(tensor.shape),
    "reversed axes": lambda tensor: tensor.transpose(0, -1).contiguous().transpose(0, -1),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_strides(run, layout):
    assert_conforms(run, *map(LAYOUTS[layout], run.operands(UNEVEN)))


@pytest.mark.parametrize("k", [64, 7])
@pytest.mark.parametrize("transposed", [False, True], ids=["kn", "nk"])
def test_a_second_call_of_the_same_layout_uses_its_own_operands(run, k, transposed):
    first = run.operands(UNEVEN, k, transposed=transposed)
    assert_conforms(run, *first)
    x, weight, offs, bias = run.operands(UNEVEN[::-1], k, transposed=transposed)
    assert_conforms(run, 2 * x, -weight, offs, 3 * bias)


@pytest.mark.parametrize(("sizes", "n"), [([1], 3), (UNEVEN, 48)])
def test_the_result_can_be_changed_in_place(run, sizes, n):
    assert_conforms(lambda *operands: run(*operands).mul_(1), *run.operands(sizes, n=n))


def test_no_operand_is_kept_alive(run):
    operands = run.operands([6, 11], 40, 56)
    assert_conforms(run, *operands)
    storages = [StorageWeakRef(each.untyped_storage()) for each in operands]
    del operands
    gc.collect()
    assert all(storage.expired() for storage in storages)


def test_strides_of_zero(run):
    x, weight, offs, _ = run.operands(UNEVEN)
    shared = weight[:1].expand_as(weight)
    assert_conforms(run, x, shared, offs, None)
    (x_grad,) = torch.autograd.grad(run(x, shared, offs).sum(), x)
    assert_close(x_grad, weight[0].double().sum(1).expand_as(x))


@pytest.mark.parametrize("where", ["beside", "cpu"])
def test_int64_offsets_on_either_device(run, where):
    x, weight, offs, bias = run.operands(UNEVEN, unused=4)
    assert_conforms(run, x, weight, offs.to("cpu" if where == "cpu" else x.device).long(), bias)


@settings(max_examples=10, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    sizes=st.lists(st.sampled_from([0, 1, 31, 63, 64, 65, 127, 129, 257]), min_size=1, max_size=6),
    unused=st.sampled_from([0, 1, 140]),
    k=st.sampled_from([16, 48, 272]),
    n=st.sampled_from([16, 48, 304]),
)
def test_random_groups(run, sizes, unused, k, n):
    assert_conforms(run, *run.operands(sizes, k, n, unused=unused, bias=False))


def test_a_nan_stays_in_its_group(run):
    x, weight, offs, bias = run.operands([13, 51, 20])
    with torch.no_grad():
        x[13:64] = weight[1] = torch.nan
    out = run(x, weight, offs, bias)
    x_grad, *per_group = torch.autograd.grad(out, [x, weight, bias], out)
    for clean in (out[:13], out[64:], x_grad[:13], x_grad[64:], *(g[[0, 2]] for g in per_group)):
        assert clean.isfinite().all()


def test_autocast(run):
    x, weight, offs, bias = run.operands(UNEVEN, dtype=torch.float32)

    def under_autocast(*operands):
        with torch.autocast(run.device, run.dtype):
            out = run(*operands)
        assert out.dtype == run.dtype
        return out

    assert_conforms(under_autocast, x, weight, offs, bias, 2 * TOLERANCES[run.dtype])


class Products(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "compat":
            self.names.append(op.name())
        return op(*args, **(kwargs or {}))


@pytest.mark.parametrize(("frozen", "product"), [(0, "grouped_outer"), (1, "grouped_mm")])
def test_a_frozen_operand_costs_no_product_and_no_memory(run, frozen, product):
    operands = run.operands(UNEVEN, bias=False)
    operands[frozen].requires_grad_(False)
    assert_conforms(run, *operands)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        out = run(*operands)
    assert [t.shape for t in saved if t.is_floating_point()] == [operands[frozen].shape]
    with Products() as products:
        out.backward(torch.ones_like(out))
    assert products.names == [f"compat::{product}"]


def test_second_derivatives(run):
    def penalty_grads(function, x, weight):
        out = function(x, weight, offs)
        grads = torch.autograd.grad(out, [x, weight], out, create_graph=True)
        return torch.autograd.grad(grads, [x, weight], [torch.ones_like(g) / 64 for g in grads])

    x, weight, offs, _ = run.operands([13, 0, 20])
    exact = [each.detach().double().requires_grad_() for each in (x, weight)]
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
