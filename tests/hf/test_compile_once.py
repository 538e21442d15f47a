"""Adapted layers of one shape share a compiled graph, and each keeps its own adapters."""

import copy
import inspect
import pickle
import sys
from types import ModuleType

import pytest
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeAttention

import compat
from compat._te import objects
from tests.hf.test_experts import IDS, assert_close, moe, step
from tests.lora.models import as_if_trained

TARGETS = ["q_proj", "k_proj", "v_proj", "o_proj", "experts"]
EVERY_EXPERT = {"num_experts": 2, "num_experts_per_tok": 2}  # so rounding cannot change the routing


@pytest.fixture(autouse=True)
def nothing_compiled_yet(monkeypatch):
    torch.compiler.reset()
    # The `kernels` package sets a variable in this call, which no compiled checkpoint allows.
    monkeypatch.setattr(Qwen3MoeAttention, "forward", inspect.unwrap(Qwen3MoeAttention.forward))


def base(layers, **fields):
    model = moe(num_hidden_layers=layers, **fields).train()
    # Otherwise the first layer's input needs no gradient, and it gets a graph without a dgrad.
    model.enable_input_require_grads()
    return model


def adapted(layers=12, **fields):
    model = base(layers, **fields)
    compat.apply_lora(model, TARGETS, r=4)
    return as_if_trained(model)


def compile_layers(model, how="in place", backend="eager", **options):
    """Returns the list that the graphs will go to."""
    graphs, layers = [], model.model.layers

    def counting(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend(backend)(graph, inputs)

    for index, layer in enumerate(layers):
        if how == "in place":
            layer.compile(backend=counting, **options)
        else:
            inner = checkpoint_wrapper(layer) if how == "checkpoint_wrapper" else layer
            layers[index] = torch.compile(inner, backend=counting, **options)
    return graphs


def results(model):
    """Without the parameters' names, which wrappers change."""
    logits, grads = step(model)
    return [logits, *grads.values()]


def replace_forwards(model):
    """As Liger does, which makes `enable_recompute` wrap each layer itself."""
    for layer in model.model.layers:
        layer.forward = type(layer).forward.__get__(layer)


@pytest.mark.parametrize(
    ("how", "recompute", "fullgraph"),
    [
        ("in place", None, False),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                ("in place", None, True),
                ("torch.compile", None, True),
                ("checkpoint_wrapper", None, True),
                ("in place", "switch", True),
                ("torch.compile", "switch", True),
                ("in place", "wrapper", True),
                ("torch.compile", "wrapper", True),
            ]
        ),
    ],
)
def test_twelve_layers_share_one_graph(how, recompute, fullgraph):
    model = adapted()
    expected = results(copy.deepcopy(model))
    assert len(expected) == 1 + 12 * 12
    if recompute == "wrapper":
        replace_forwards(model)
    if recompute:
        compat.enable_recompute(model)
    backend = "aot_eager" if fullgraph else "eager"
    graphs = compile_layers(model, how, backend, fullgraph=fullgraph)
    for _ in range(3):  # the watch for idle adapters ends with the second
        assert_close(results(model), expected)
    assert len(graphs) == 1


@pytest.mark.slow
def test_recomputation_shares_the_graph_where_it_looks_for_te_modules(monkeypatch):
    monkeypatch.setattr(objects, "TE_MODULE", "torch")  # as if TE were imported
    monkeypatch.setattr(objects, "resolve", lambda _, default: default)
    model = adapted(3)
    expected = results(model)
    compat.enable_recompute(model)
    graphs = compile_layers(model, "torch.compile", fullgraph=True)
    assert_close(results(model), expected)
    monkeypatch.setitem(sys.modules, "imported_later", ModuleType("imported_later"))
    assert_close(results(model), expected)
    assert len(graphs) == 1


@pytest.mark.slow
def test_the_layers_of_an_unpickled_model_share_one_graph():
    model = moe(num_hidden_layers=3).train()
    compat.apply_lora(model, TARGETS, r=4)
    twin = pickle.loads(pickle.dumps(as_if_trained(model)))
    twin.enable_input_require_grads()
    graphs = compile_layers(twin, fullgraph=True)
    assert_close(results(twin), results(model))
    assert len(graphs) == 1


@pytest.mark.slow
@pytest.mark.parametrize("target", ["v_proj", "experts"])
def test_a_layer_whose_adapters_differ_does_not_get_another_s_graph(target):
    model = base(6)
    layers = model.model.layers
    for index, alpha in {0: 8, 1: 24, 3: 8, 4: 8, 5: 40}.items():  # the third layer has none
        compat.apply_lora(model, [f"layers.{index}.*.{target}"], r=4, alpha=alpha)
    compat.use_experts(as_if_trained(model))
    twin = copy.deepcopy(model)
    compile_layers(model, backend="aot_eager", fullgraph=True)
    with compat.disable_adapters(layers[3]), compat.disable_adapters(twin.model.layers[3]):
        assert_close(results(model), results(twin))
    assert_close(results(model), results(twin))
    for own in (model, twin):
        compat.remove_lora(own.model.layers[4])
    assert_close(results(model), results(twin))


@pytest.mark.slow
def test_layers_on_the_fused_kernels_share_one_graph():
    pytest.importorskip("triton")
    if torch.cuda.is_available():
        pytest.skip("Triton does not interpret here")
    model = adapted(2, **EVERY_EXPERT).half()
    compat.use_experts(model, backend="triton")
    expected = results(model)
    graphs = compile_layers(model, backend="aot_eager", fullgraph=True)
    for own, true in zip(results(model), expected, strict=True):
        assert (own - true).float().norm() < 0.03 * true.float().norm()
    assert len(graphs) == 1
    targets = [str(node.target) for part in graphs[0].modules() for node in part.graph.nodes]
    assert any(target.endswith(".experts.default") for target in targets)


@pytest.mark.gpu
@pytest.mark.parametrize("recompute", [False, True])
def test_twelve_layers_share_one_graph_under_cuda_graphs(recompute):
    model = base(12, **EVERY_EXPERT)
    compat.apply_lora(model.to("cuda", torch.float16), TARGETS, r=16)
    twin = copy.deepcopy(as_if_trained(model))
    if recompute:
        compat.enable_recompute(model)
    for index, layer in enumerate(model.model.layers):
        model.model.layers[index] = torch.compile(layer, mode="reduce-overhead", fullgraph=True)

    def flat_results(model, ids):
        model.zero_grad()
        torch.compiler.cudagraph_mark_step_begin()
        logits = model(ids, use_cache=False).logits.float()
        logits.square().sum(-1).mean().backward()
        by_layer = (
            torch.cat([p.grad.flatten() for p in layer.parameters() if p.requires_grad])
            for layer in model.model.layers
        )
        return [logits.detach(), *by_layer]

    counters = torch._dynamo.utils.counters
    counters.clear()
    for shift in range(4):  # a warm-up, a recording, and replays on other tokens
        ids = (IDS.cuda() + shift) % model.config.vocab_size
        for own, true in zip(flat_results(model, ids), flat_results(twin, ids), strict=True):
            assert (own - true).norm() < 0.05 * true.norm()
    assert counters["stats"]["unique_graphs"] == 1
    assert not counters["inductor"]["cudagraph_skips"]
