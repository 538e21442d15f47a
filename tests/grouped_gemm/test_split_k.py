"""No gradient loses a token to cuBLAS's split-K fault: on a model of it, and on a real GPU."""

import pytest
import torch
from packaging.version import Version
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._python_dispatch import TorchDispatchMode

import compat
from compat._backends import split_k, te_linear
from compat._backends.grouped_gemm.groups import PaddedGroups
from compat._environment.report import Blas, Gpu
from compat._registry import kernel_support
from compat._selftest.cases.grouped_gemm import Runner, assert_conforms
from compat._selftest.cases.recipes import STATELESS, recipe_named
from tests.grouped_gemm.conftest import ON_GPU, careless_matmul
from tests.grouped_gemm.split_k import (
    COUNTS,
    faulty_mm,
    last_row_gradients,
    lost_terms,
    pose_as_faulty,
)

SHAPES = [(64, 64), (16, 1024)]  # cuBLAS splits K only when the output has few tiles


@pytest.fixture
def faulty(monkeypatch):
    pose_as_faulty(monkeypatch)


def test_the_model_loses_what_was_measured():
    assert [lost_terms(k) for k in (8193, 8648, 11528, 16385, 11520)] == [1, 8, 8, 1, 0]


def test_the_ranges_cover_every_token_and_none_can_lose_one():
    for tokens in (*range(9000), *COUNTS):
        ranges = split_k.safe_ranges(tokens)
        assert [0, *(rows.stop for rows in ranges)] == [*(rows.start for rows in ranges), tokens]
        assert not any(lost_terms(rows.stop - rows.start) for rows in ranges)


def test_a_sum_that_cannot_be_hit_stays_one_gemm():
    assert all(len(split_k.safe_ranges(tokens)) == 1 for tokens in (*range(513), 1000, 2068, 8192))
    assert split_k.token_ranges(8193, torch.device("cpu")) == [slice(0, 8193)]


@pytest.mark.parametrize(
    ("arch", "loaded", "built_for", "drops"),
    [
        ("sm_90", "13.1.0", "13.0", True),
        ("sm_103", "12.8.4", "12.8", True),
        ("sm_90", "12.6.1", "12.6", False),
        ("sm_90", "13.8.0", "13.0", False),
        ("sm_90", "13.8.0", "12.8", True),  # that one is TE's, and torch has another
        ("sm_90", None, "13.0", True),
        ("sm_80", "13.1.0", "13.0", False),
        ("sm_120", "13.1.0", "13.0", False),
    ],
)
def test_which_cublas_is_faulty(monkeypatch, arch, loaded, built_for, drops):
    monkeypatch.setattr(
        kernel_support, "find_blas", lambda: Blas("cuBLASLt", loaded and Version(loaded))
    )
    monkeypatch.setattr(torch.version, "cuda", built_for)
    assert kernel_support.torch_drops_split_k_tail.__wrapped__(Gpu("", arch, "cuda")) is drops


def test_one_compiled_graph_serves_every_long_count(monkeypatch):
    monkeypatch.setattr(split_k, "torch_drops_split_k_tail", lambda gpu: True)
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(split_k.wgrad, backend=counter, fullgraph=True, dynamic=True)
    for tokens in (8193, 8192, 8194, 641):
        a, b = torch.ones(tokens, 4), torch.ones(tokens, 3)
        assert compiled(a, b).eq(tokens).all()
    assert counter.frame_count == 1
    assert "addmm" in counter.graphs[0].code


def per_group_wgrad(left, right, offs):
    spans = map(slice, [0, *offs.tolist()], offs.tolist())
    return torch.stack([torch.mm(left[rows].T, right[rows]) for rows in spans])


@pytest.mark.parametrize("backend", ["torch", "theirs"])
def test_the_last_row_reaches_every_gradient(faulty, backend):
    run = Runner(backend, "cpu", torch.float32)
    with compat.register_backend("theirs", careless_matmul, per_group_wgrad):
        for count in COUNTS[:3]:
            assert last_row_gradients(run, [5, count, 513], 8, 4).eq(1).all()
        assert_conforms(run, *run.operands([0, 1025, 13, 0, 513], unused=3))


@pytest.mark.parametrize("multiple", [16, 32])
def test_a_recipes_groups_are_padded_to_sizes_that_lose_nothing(multiple):
    sizes = [13, 0, *range(4000, 40_000, 2003)]
    x, offs = torch.randn(sum(sizes) + 3, multiple), torch.tensor(sizes).cumsum(0)
    plain, groups = (PaddedGroups(offs, len(x), multiple, x.device, on) for on in (False, True))
    assert any(map(lost_terms, plain.sizes))
    assert not any(map(lost_terms, groups.sizes))
    assert groups.sizes[0] == multiple
    padded = groups.pad(x)
    for group, rows in zip(
        padded.split(groups.sizes), x[:-3].split(sizes[:1] + sizes[2:]), strict=True
    ):
        assert torch.equal(group[: len(rows)], rows)
        assert not group[len(rows) :].any()
    assert torch.equal(groups.unpad(padded, multiple)[:-3], x[:-3])


class FaultyGemms(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return (faulty_mm if func is torch.ops.aten.mm.default else func)(*args, **kwargs or {})


def last_token_wgrad(layer, tokens):
    x = layer.weight.new_ones(1, tokens, layer.in_features).requires_grad_()
    out = layer(x)
    assert out.shape == (1, tokens, layer.out_features)
    x_grad, weight_grad = torch.autograd.grad(out[0, -1].sum(), [x, layer.weight])
    assert x_grad[0, -1].any()
    assert not x_grad[0, :-1].any()
    return weight_grad


def test_the_hooks_of_a_te_layer_keep_its_last_token(faulty):
    layer = nn.Linear(8, 4)
    with FaultyGemms():
        assert not last_token_wgrad(layer, 8193).any()
        te_linear._keep_every_token(layer)
        assert all(last_token_wgrad(layer, tokens).eq(1).all() for tokens in (8193, 7))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "run", [f"cuda-{name}" for name in ON_GPU if "/" not in name], indirect=True
)
def test_on_a_gpu_the_last_row_reaches_every_gradient(run):
    # In FP16 the torch backend loops over cuBLAS, and in BF16 it has a kernel of its own.
    dtypes = (torch.bfloat16, torch.float16) if run.backend == "torch" else (torch.bfloat16,)
    lost = [
        (count, shape, dtype)
        for dtype in dtypes
        for shape in SHAPES
        for count in COUNTS
        if not last_row_gradients(run, [5, count], *shape, device="cuda", dtype=dtype).eq(1).all()
    ]
    assert not lost


@pytest.mark.gpu
@pytest.mark.te
@pytest.mark.parametrize("backend", ["auto", "torch"])
@pytest.mark.parametrize("name", STATELESS)
def test_on_a_gpu_the_last_row_reaches_a_recipes_gradients(name, backend):
    recipe = recipe_named(name)
    if name == "MXFP4BlockScaling" and backend == "torch":
        pytest.skip("it cannot read MXFP4")

    def multiply(x, weight, offs, bias):
        return compat.grouped_mm(x, weight, offs, bias=bias, backend=backend, recipe=recipe)

    def error(count):
        like = {"device": "cuda", "dtype": torch.bfloat16}
        return (last_row_gradients(multiply, [5, count], 128, 128, **like) - 1).abs().max()

    assert [count for count in COUNTS if not error(count) < 0.5] == []


@pytest.mark.gpu
@pytest.mark.te
@pytest.mark.parametrize(("inputs", "outputs"), SHAPES)
def test_on_a_gpu_the_last_token_reaches_a_converted_layers_wgrad(inputs, outputs):
    model = nn.Sequential(nn.Linear(inputs, outputs, device="cuda", dtype=torch.bfloat16))
    compat.use_te(model)
    assert [count for count in COUNTS if not last_token_wgrad(model[0], count).eq(1).all()] == []
