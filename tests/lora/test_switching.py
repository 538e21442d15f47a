"""Several named adapters, and running without any."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import compat
from tests.lora.models import as_if_trained, snapshot, two_blocks

X = torch.randn(4, 32, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def model():
    model = two_blocks()
    compat.apply_lora(model, ["up", "down"], r=2, alpha=2, name="first")
    compat.apply_lora(model, "0.up", r=3, alpha=6, name="second")
    return as_if_trained(model)


def expected(layer, *names):
    scaling = {"first": 1, "second": 2}
    updates = (scaling[n] * layer.lora_B[n].weight @ layer.lora_A[n].weight for n in names)
    return F.linear(X, layer.weight + sum(updates), layer.bias)


def training(model):
    return {name.split(".")[-2] for name, p in model.named_parameters() if p.requires_grad}


@pytest.mark.parametrize("is_compiled", [False, True])
def test_only_the_active_adapters_run_and_train(model, is_compiled):
    torch.compiler.reset()
    layer = model[0].up
    run = torch.compile(layer, fullgraph=True, backend="eager") if is_compiled else layer
    assert_close(run(X), expected(layer, "second"))
    assert_close(model[1](X), two_blocks()[1](X))
    for names in (["first"], ["first", "second"], ["second"]):
        compat.set_adapter(model, names)
        assert_close(run(X), expected(layer, *names))
        assert training(model) == set(names)
        with compat.disable_adapters(model):
            assert_close(run(X), expected(layer))


def test_disabling_nests_and_survives_an_error(model):
    adapted, handle = model(X), compat.disable_adapters(model)
    with pytest.raises(ValueError, match="no adapter is active"), compat.disable_adapters(model):
        compat.merge_lora(model)
    assert torch.equal(model(X), two_blocks()(X))
    handle.undo()
    assert torch.equal(model(X), adapted)


def test_a_deep_copy_is_disabled_for_as_long_as_its_original(model):
    adapted, handle = model(X), compat.disable_adapters(model)
    twin, reference = copy.deepcopy(model), copy.deepcopy(model)
    compat.set_adapter(twin, "second")
    assert torch.equal(twin(X), two_blocks()(X))
    compat.remove_lora(reference)
    with pytest.warns(UserWarning, match="copy of the model.*remove_lora"):
        handle.undo()
    assert torch.equal(twin(X), adapted)
    assert torch.equal(reference(X), two_blocks()(X))
    with compat.disable_adapters(twin):
        assert torch.equal(model(X), adapted)


def test_a_model_pickled_while_disabled_can_be_enabled(model):
    with compat.disable_adapters(model):
        data = pickle.dumps(model)
    with pytest.warns(UserWarning, match="pickled under disable_adapters"):
        twin = pickle.loads(data)
    assert torch.equal(twin(X), two_blocks()(X))
    compat.set_adapter(twin, "second")
    assert torch.equal(twin(X), model(X))


def test_a_deep_copy_of_a_reversible_merge_unmerges_alone(model):
    adapted = model(X)
    compat.merge_lora(model, reversible=True)
    merged, twin = snapshot(model), copy.deepcopy(model)
    compat.unmerge_lora(twin)
    assert torch.equal(twin(X), adapted)
    assert snapshot(model) == merged


def test_merging_takes_the_active_adapters_and_keeps_the_others(model):
    layer = model[0].up
    second, both = expected(layer, "second"), expected(layer, "first", "second")
    compat.merge_lora(model)
    assert_close(layer(X), second)
    assert not layer.weight.requires_grad
    compat.set_adapter(model, "first")
    assert_close(layer(X), both)


def test_removing_one_at_a_time(model):
    compat.remove_lora(model, name="second")
    assert (list(model[0].up.lora_A), training(model)) == (["first"], set())
    compat.remove_lora(model, name="first")
    assert snapshot(model) == snapshot(two_blocks())


def test_files_hold_one_adapter_under_any_name(model, tmp_path):
    second = model(X)
    compat.save_adapter(model, tmp_path)
    compat.set_adapter(model, ["first", "second"])
    with pytest.raises(ValueError, match=r"could mean \['first', 'second'\]"):
        compat.save_adapter(model, tmp_path)
    compat.load_adapter(model, tmp_path, name="third")
    assert torch.equal(model(X), second)
    assert training(model) == {"third"}
    compat.save_adapter(model, tmp_path, name="first")
    assert len(compat.load_adapter(two_blocks(), tmp_path).layers) == 4


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: compat.set_adapter(model, ["first", "secnod"]), "Did you mean 'second'"),
        (lambda model: compat.set_adapter(model, []), "use disable_adapters"),
        (lambda model: compat.remove_lora(model, name="default"), "no adapter 'default'"),
        (lambda model: compat.save_adapter(model, "unused", name="third"), "no adapter 'third'"),
    ],
)
def test_a_wrong_name_changes_nothing(model, call, message):
    before = snapshot(model)
    with pytest.raises(ValueError, match=message):
        call(model)
    assert snapshot(model) == before
