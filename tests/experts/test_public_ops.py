"""`grouped_mlp` and `moe_mlp`: their arguments, compiling, and that weights stay where they are."""

import functools
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.profiler import ProfilerActivity, profile

import compat
from compat._selftest.cases.expert_block import Case, in_float64, with_gradients
from compat._selftest.cases.experts import SORTED, SORTED_WITH_ALL, WEIGHT_FORMS

E, H, INNER, ROWS = 2, 4, 3, 6
GATE = torch.ones(E, H, INNER)
A, B = torch.ones(E, H, 1), torch.ones(E, 1, 2 * INNER)
SHARED = {
    "x": torch.ones(ROWS, H),
    "gate_up": torch.ones(E, H, 2 * INNER),
    "down": torch.ones(E, INNER, H),
}
GOOD = {
    "grouped_mlp": SHARED | {"counts": [2, 4]},
    "moe_mlp": SHARED
    | {"topk_ids": torch.ones(ROWS, 1).long(), "topk_weights": torch.ones(ROWS, 1)},
}


def assert_refused(function, change, error, message):
    with pytest.raises(error, match=message) as caught:
        getattr(compat, function)(**GOOD[function] | change)
    assert isinstance(caught.value, compat.Error)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": [1.0]}, TypeError, "x must be a floating-point tensor, not list"),
        ({"x": torch.ones(ROWS, H + 1)}, ValueError, r"\[(M|tokens), 4\]"),
        ({"x": torch.ones(ROWS, H, device="meta")}, ValueError, "one device"),
        ({"gate_up": None}, TypeError, "gate_up must be a tensor.*or a list"),
        ({"gate_up": torch.ones(H, 6)}, ValueError, r"gate_up must have shape \[E, K, N\]"),
        ({"gate_up": torch.ones(E, H, 7)}, ValueError, "cannot halve"),
        ({"gate_up": torch.ones(E, 6, H)}, ValueError, r"pass their \.mT"),
        ({"gate_up": torch.ones(E, H, 6).char()}, TypeError, "compat.quantize"),
        ({"gate_up": []}, ValueError, "gate_up is empty"),
        ({"gate_up": [GATE] * 3}, ValueError, r"gate_up\[0\] must have shape \[K, N\]"),
        ({"gate_up": (GATE, GATE[0])}, ValueError, r"up must have shape \[E, K, N\]"),
        ({"gate_up": (GATE, None)}, TypeError, "up must be a tensor"),
        ({"gate_up": (GATE[:1], GATE)}, ValueError, r"gate must have shape \[2, 4, 3\], as up"),
        ({"gate_up": (GATE, GATE), "activation": "gelu"}, ValueError, "needs a gated activation"),
        ({"gate_up": (GATE, GATE), "interleaved": True}, ValueError, "is not interleaved"),
        ({"down": torch.ones(E, H, INNER)}, ValueError, r"down must have shape \[2, 3, 4\].*mT"),
        ({"down": [torch.ones(INNER, H)]}, ValueError, r"got \[1, 3, 4\]"),
        ({"down": torch.ones(E, INNER, H, device="meta")}, ValueError, "down is on meta"),
        ({"activation": "silu"}, ValueError, r"\[2, 6, 4\].*no gate"),
        ({"activation": "swish"}, ValueError, "unknown. Use swiglu, geglu"),
        ({"activation": None}, TypeError, "or a function"),
        ({"activation": F.silu}, ValueError, r"turn \[6, 6\] into the \[6, 3\]"),
        ({"activation": lambda x: x.chunk(2, 1)}, ValueError, "gave tuple"),
        ({"activation": F.glu, "limit": 7.0}, ValueError, "would ignore them"),
        ({"activation": "relu2", "interleaved": True}, ValueError, "would ignore them"),
        ({"activation": "geglu", "alpha": 1.702}, ValueError, "alpha is for swiglu"),
        ({"limit": 0}, ValueError, "limit=None"),
        ({"offset": float("nan")}, ValueError, "finite"),
        ({"alpha": torch.tensor(1.7)}, TypeError, "Python numbers"),
        ({"gate_up_bias": torch.ones(E, INNER)}, ValueError, r"gate_up_bias.*\[2, 6\], not"),
        ({"down_bias": torch.ones(H)}, ValueError, "down_bias must have shape"),
        ({"down_bias": torch.ones(E, H).long()}, TypeError, "down_bias is torch.int64"),
        ({"gate_up_lora": (A, B)}, TypeError, r"\(a, b, scale\)"),
        ({"gate_up_lora": (A, None, 1.0)}, TypeError, r"\(a, b, scale\)"),
        ({"gate_up_lora": (A, B, torch.tensor(1.0))}, TypeError, "Python number"),
        ({"gate_up_lora": (A.mT, B.mT, 1.0)}, ValueError, r"a must have shape.*\.mT"),
        ({"gate_up_lora": (A, B[..., :3], 1.0)}, ValueError, r"b must have shape \[2, 1, 6\]"),
        ({"gate_up_lora": (A[..., :0], B[:, :0], 1.0)}, ValueError, "rank 0"),
        ({"down_lora": (A, B.to("meta"), 1.0)}, ValueError, "down_lora's b is on meta"),
        ({"backend": "cutlass"}, ValueError, "names no backend"),
    ],
)
@pytest.mark.parametrize("function", GOOD)
def test_wrong_parameters_get_a_clear_error(function, change, error, message):
    assert_refused(function, change, error, message)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"counts": None}, TypeError, "exactly one of.*neither"),
        ({"offs": [2, 6]}, TypeError, "exactly one of.*both"),
        ({"counts": [2, 4, 0]}, ValueError, "3 entries.*2 groups"),
        ({"counts": [2, 5]}, ValueError, "x has 6 rows"),
        ({"counts": [3, -1]}, ValueError, "No count may be negative"),
        ({"counts": torch.tensor([2, 4], device="meta")}, ValueError, "is on meta"),
        ({"probs": torch.ones(ROWS - 1)}, ValueError, r"\[6\] or \[6, 1\]"),
        ({"probs": torch.ones(ROWS, 2)}, ValueError, r"\[6\] or \[6, 1\]"),
        ({"probs": 0.5}, TypeError, "probs must be a floating-point tensor"),
        ({"probs": torch.ones(ROWS, device="meta")}, ValueError, "probs is on meta"),
    ],
)
def test_wrong_groups_and_probs_get_a_clear_error(change, error, message):
    assert_refused("grouped_mlp", change, error, message)


def test_routing_must_be_tensors():
    assert_refused("moe_mlp", {"topk_ids": [[0]] * ROWS}, TypeError, "as tensors")


@pytest.mark.parametrize("function", GOOD)
def test_meta_tensors_give_the_shape(function):
    arguments = {k: v.to("meta") if torch.is_tensor(v) else v for k, v in GOOD[function].items()}
    assert getattr(compat, function)(**arguments).shape == (ROWS, H)


def test_first_and_second_derivatives_against_finite_differences():
    def mlp(x, probs, down, bias, *matrices):
        gate_up = (matrices[:2], matrices[2:])
        return compat.grouped_mlp(x, gate_up, down, counts=[2, 1], probs=probs, down_bias=bias)

    shapes = [(4, 2), (4, 1), (2, 3, 2), (2, 2), *[(2, 3)] * 4]
    operands = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    assert torch.autograd.gradcheck(mlp, operands)
    assert torch.autograd.gradgradcheck(mlp, operands)


def test_an_activations_own_parameters_train_and_padding_does_not_reach_them():
    torch.manual_seed(0)
    x, up, down = torch.randn(5, H), torch.randn(1, H, INNER), torch.randn(1, INNER, H)
    x[3:], activation = torch.nan, nn.PReLU()
    ours = compat.grouped_mlp(x, up, down, counts=[3], activation=activation)
    theirs = activation(x[:3] @ up[0]) @ down[0]
    grads = [torch.autograd.grad(out.sum(), activation.weight) for out in (ours, theirs)]
    torch.testing.assert_close(*grads)


@pytest.mark.parametrize("form", ["a pair of [E,N,K]", "matrices of [N,K]"])
def test_autocast(run, form):
    case = WEIGHT_FORMS[form]
    block = functools.partial(case.block, backend=run.backend)
    _, routing = run.operands(case)
    tensors = case.tensors(run.device, torch.float32)
    run.check(case, tensors, routing, torch.autocast(run.device, run.dtype)(block))


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(SORTED_WITH_ALL, id="stacked"),
        pytest.param(WEIGHT_FORMS["a pair of lists"], id="lists", marks=pytest.mark.slow),
        pytest.param(replace(SORTED, probs_rank=2), id="column", marks=pytest.mark.slow),
    ],
)
def test_sorted_rows_compile_whole_for_any_counts(run, case):
    torch.compiler.reset()
    compiled = torch.compile(
        functools.partial(case.block, backend=run.backend),
        fullgraph=True,
        backend="inductor" if run.device == "cuda" else "aot_eager",
    )
    for tokens, counts, stance in (
        (210, case.counts, "default"),
        (40, (0, 33, 2, 5), "default"),
        (57, (50, 0, 0, 1), "fail_on_recompile"),
    ):
        sized = replace(case, tokens=tokens, counts=counts)
        with torch.compiler.set_stance(stance):
            run.check(sized, *run.operands(sized), compiled)


@pytest.mark.slow
def test_a_module_of_parameter_lists_compiles_whole():
    case = replace(Case(tokens=9), is_pair=True, placement="apart", is_transposed=True)
    tensors, topk_ids = case.tensors("cpu", torch.float32), case.topk_ids("cpu")
    module = nn.ModuleDict(
        {name: nn.ParameterList(case.matrices(tensors, name)) for name in case.weight_names}
    )
    tensors |= dict(module.named_parameters())

    @torch.compile(fullgraph=True, backend="aot_eager")
    def block(x, topk_weights):
        return compat.moe_mlp(x, (module.gate, module.up), module.down, topk_ids, topk_weights)

    exact = in_float64(tensors)
    actual = with_gradients(block(tensors["x"], tensors["topk_weights"]), tensors)
    expected = with_gradients(case.reference(exact, topk_ids), exact)
    torch.testing.assert_close(actual, expected, check_dtype=False, rtol=1e-4, atol=1e-4)


def largest_allocation(step, device):
    """In bytes. On a GPU it is the peak, which is no less."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        step()
        return torch.cuda.max_memory_allocated() - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        step()
    return max(event.self_cpu_memory_usage for event in profiler.events())


@pytest.mark.parametrize(
    "form",
    [
        {},
        {"is_transposed": True},
        {"flipped": ("down",)},
        {"is_pair": True},
        {"placement": "apart"},
        {"placement": "reversed", "is_pair": True, "is_transposed": True},
    ],
    ids=lambda form: " ".join(form) or "stacked",
)
@pytest.mark.parametrize("counts", [None, (1, 1)], ids=["moe_mlp", "grouped_mlp"])
def test_weights_are_never_copied(run, form, counts):
    size = 1024 if run.device == "cuda" else 256
    case = Case(tokens=2, top_k=1, experts=2, hidden=size, inner=size, counts=counts, **form)
    tensors, routing = run.operands(case)
    for name, tensor in tensors.items():
        tensor.requires_grad_(name == "x")

    def step():
        torch.autograd.grad(case.block(tensors, routing, run.backend).sum(), tensors["x"])

    step()  # which may allocate a library's workspace
    smallest_matrix = size * size * run.dtype.itemsize
    assert 0 < largest_allocation(step, run.device) < smallest_matrix
