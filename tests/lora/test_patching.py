import copy
import io
import pickle
from functools import partial
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import compat
from tests.lora.models import adapted, as_if_trained, lora_weights, snapshot, two_blocks

X = torch.randn(3, 5, 32, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("r", [1, 3, 8, 100])
@pytest.mark.parametrize("shape", [(32,), (0, 32), (7, 32), (2, 3, 32)])
def test_output_and_gradients_are_those_of_the_updated_weight(r, shape):
    layer = adapted("0.up", r=r, alpha=5)[0].up
    x, (a, b) = torch.randn(shape, requires_grad=True), lora_weights(layer)
    out, expected = layer(x), F.linear(x, layer.weight + 5 / r * b @ a, layer.bias)
    grad = torch.randn_like(out)
    assert_close(out, expected)
    grads = [torch.autograd.grad(y, [x, a, b], grad) for y in (out, expected)]
    assert_close(*grads, atol=1e-4, rtol=1e-4)


def test_patching_keeps_the_output_the_objects_and_the_state_keys():
    model = two_blocks()
    layer, keys, before = model[0].up, set(model.state_dict()), model(X)
    report = compat.apply_lora(model, ["up"], r=4)
    assert_close(model(X), before, atol=0, rtol=0)
    assert model[0].up is layer
    assert type(layer) is nn.Linear
    added = {f"{at}.up.lora_{matrix}.default.weight" for at in (0, 1) for matrix in "AB"}
    assert set(model.state_dict()) == keys | added
    assert {name for name, p in model.named_parameters() if p.requires_grad} == added
    assert [(row.name, row.base, row.adapters) for row in report.layers] == [
        ("0.up", "nn.Linear", "torch"),
        ("1.up", "nn.Linear", "torch"),
    ]
    assert report.trainable_parameters == 2 * 4 * (32 + 64)
    assert str(report).startswith("2 x nn.Linear: rank 4, alpha 16")


def test_removal_restores_the_model_and_what_was_frozen_before():
    model = two_blocks()
    model[1].norm.requires_grad_(False)
    before = snapshot(model)
    compat.apply_lora(model, "up")
    compat.apply_lora(model, "down", r=2)
    assert sum(p.requires_grad for p in model.parameters()) == 8
    compat.remove_lora(as_if_trained(model))
    assert snapshot(model) == before


class Pair(NamedTuple):
    out: torch.Tensor
    bias: torch.Tensor


class DeferredBias(nn.Linear):
    def forward(self, x, *, pack=tuple):
        return pack([F.linear(x, self.weight), self.bias])


@pytest.mark.parametrize("pack", [tuple, list, Pair._make])
def test_a_subclass_keeps_its_keywords_and_its_tuple(pack):
    layer = DeferredBias(32, 8)
    compat.apply_lora(layer, "all-linear", r=2, alpha=2)
    a, b = lora_weights(as_if_trained(layer))
    result = layer(x=X, pack=pack)
    assert type(result) is type(pack([X, X]))
    assert result[1] is layer.bias
    assert_close(result[0], F.linear(X, layer.weight + b @ a))


def test_a_subclass_that_returns_something_else_is_caught():
    layer = DeferredBias(32, 8)
    compat.apply_lora(layer, "all-linear")
    with pytest.raises(NotImplementedError, match="does not return its GEMM's output first"):
        layer(X, pack=lambda both: both[::-1])


def test_an_earlier_hook_sees_the_adapted_output():
    model, seen = two_blocks(), []
    model[0].up.register_forward_hook(lambda module, args, out: seen.append(out))
    compat.apply_lora(model, "up")
    assert as_if_trained(model)[0].up(X) is seen[0]


def test_torchs_fused_encoder_path_does_not_skip_the_adapter():
    model = nn.TransformerEncoderLayer(32, 2, 16, dropout=0, batch_first=True)
    with pytest.raises(NotImplementedError, match="never calls it"):
        compat.apply_lora(model, "out_proj")
    assert len(compat.apply_lora(model, "all-linear").layers) == 2
    expected = as_if_trained(model)(X)
    with torch.no_grad():
        assert_close(model.eval()(X), expected)


def test_under_autocast_and_compile():
    model = adapted()
    expected = model(X)
    assert_close(torch.compile(model, fullgraph=True, backend="aot_eager")(X), expected)
    with torch.autocast("cpu", torch.bfloat16):
        assert model[0].up(X).dtype == torch.bfloat16
        assert_close(model(X), expected, atol=0.05, rtol=0.05)


def test_a_graph_compiled_for_a_plain_layer_is_not_reused_for_an_adapted_one():
    torch.compiler.reset()
    model = two_blocks().requires_grad_(False)
    compiled, plain = torch.compile(model, fullgraph=True, backend="eager"), model(X)
    assert_close(compiled(X), plain)
    compat.apply_lora(model, "up")
    assert not torch.allclose(as_if_trained(model)(X), plain)
    assert_close(compiled(X), model(X))
    compat.remove_lora(model)
    assert_close(compiled(X), plain)


@pytest.mark.parametrize("theirs_first", [True, False])
def test_someone_elses_wrapper_survives(theirs_first):
    layer, calls = two_blocks()[0].up, []
    plain = layer(X)

    def wrap():
        inner = layer.forward
        layer.forward = lambda x: calls.append(x) or inner(x)

    steps = [wrap, lambda: compat.apply_lora(layer, "all-linear")]
    for step in steps if theirs_first else reversed(steps):
        step()
    for _ in range(2):
        a, b = lora_weights(as_if_trained(layer))
        assert_close(layer.forward(X), plain + 2 * X @ a.T @ b.T)
        compat.remove_lora(layer)
        assert torch.equal(layer(X), plain)
        compat.apply_lora(layer, "all-linear")
    assert len(calls) == 4


def of_negated(forward, x):
    return forward(-x)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
@pytest.mark.parametrize("theirs_first", [True, False])
def test_a_copy_keeps_someone_elses_wrapper_and_runs_its_own_adapter(theirs_first, clone):
    layer = two_blocks()[0].up
    plain = layer(-X)
    steps = [
        lambda: setattr(layer, "forward", partial(of_negated, layer.forward)),
        lambda: compat.apply_lora(layer, "all-linear"),
    ]
    for step in steps if theirs_first else reversed(steps):
        step()
    twin, method = clone([layer, layer.forward])
    a, b = lora_weights(as_if_trained(twin))
    for run in (twin, method):
        assert_close(run(X), plain + 2 * (X if theirs_first else -X) @ a.T @ b.T)
    assert_close(layer(X), plain)
    compat.remove_lora(twin)
    assert torch.equal(twin(X), plain)


def test_an_fp16_model_trains():
    model = two_blocks().half()
    compat.apply_lora(model, "up")
    optimizer, losses = torch.optim.AdamW(model.parameters()), []
    for _ in range(3):
        losses.append(model(X.half()).float().square().mean())
        losses[-1].backward()
        optimizer.step()
    assert losses[2] < losses[0]


def pickled(model):
    file = io.BytesIO()
    torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled])
def test_a_copy_is_adapted_and_independent(duplicate):
    model = adapted()
    expected, twin = model(X), duplicate(model)
    assert_close(twin(X), expected)
    compat.remove_lora(twin)
    assert_close(twin(X), two_blocks()(X))
    assert_close(model(X), expected)


@pytest.mark.parametrize(
    ("targets", "options", "error", "message"),
    [
        (["up", "donw"], {}, ValueError, "'donw' matches no module.*Did you mean 'down'"),
        (["own"], {}, ValueError, "matches no module"),
        ([], {}, ValueError, "empty"),
        ([nn.Linear], {}, TypeError, "module names"),
        (None, {}, TypeError, "module names"),
        (["up", "norm"], {}, NotImplementedError, r"'0.norm' \(LayerNorm\)"),
        ("up", {"r": 0}, ValueError, "rank"),
        ("up", {"r": 2.5}, ValueError, "rank"),
        ("up", {"alpha": float("nan")}, ValueError, "alpha"),
        ("*.norm", {}, ValueError, "matches no layer that takes an adapter"),
        ("up", {"r": {"0.up": 4}}, ValueError, "no value for '1.up'"),
        ("up", {"alpha": {"down": 4, "*": 8}}, ValueError, "'down', which is none of the targets"),
        ("up", {"dropout": 1}, ValueError, "below 1"),
        ("up", {"rslora": "yes"}, ValueError, "True or False"),
        ("up", {"dtype": torch.int8}, TypeError, "cannot hold an adapter"),
        ("up", {"name": "a.b"}, ValueError, "cannot name an adapter"),
        ("up", {"name": "train"}, ValueError, "cannot name an adapter"),
        ("up", {"adapters": "triton"}, ValueError, "'auto', 'torch' or 'te'"),
        ("up", {"adapters": "te"}, compat.Error, "Transformer Engine|TE needs a GPU"),
    ],
)
def test_a_bad_request_changes_nothing(targets, options, error, message):
    model = two_blocks()
    before = snapshot(model)
    with pytest.raises(error, match=message):
        compat.apply_lora(model, targets, **options)
    assert snapshot(model) == before


def test_layers_that_cannot_take_an_adapter_are_named():
    integers = nn.Linear(4, 4)
    integers.weight = nn.Parameter(torch.zeros(4, 4, dtype=torch.int8), requires_grad=False)
    for model, message in [
        (adapted("1.down"), "'1.down'.*an adapter already"),
        (nn.LazyLinear(4), "size is not known"),
        (integers, "torch.int8"),
        (nn.ReLU(), "no linear layers"),
        ("gpt2", "must be a torch.nn.Module"),
    ]:
        with pytest.raises(compat.Error, match=message):
            compat.apply_lora(model, "all-linear")


@pytest.mark.parametrize("function", ["remove_lora", "merge_lora", "disable_adapters"])
def test_a_model_with_no_adapters_is_an_error(function):
    with pytest.raises(ValueError, match="has no adapters"):
        getattr(compat, function)(two_blocks())


@pytest.mark.gpu
def test_data_parallel_is_refused_by_name():
    model = nn.Sequential(nn.Linear(16, 16, device="cuda"))
    compat.apply_lora(model, "all-linear")
    with pytest.raises(NotImplementedError, match="Use DDP"):
        nn.DataParallel(model, device_ids=[0, 0])(torch.ones(4, 16, device="cuda"))
