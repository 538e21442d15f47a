import copy
import functools
import pickle
import types

import pytest
import torch
from torch import nn

import compat
from tests.hf import zoo
from tests.lora.models import as_if_trained


def step(model):
    """The gradients, and how often the first layer's MLP ran."""
    calls, input_ids = [], zoo.tokens()["input_ids"]
    model.zero_grad()
    torch.manual_seed(1)
    with model.get_decoder().layers[0].mlp.register_forward_pre_hook(lambda *_: calls.append(1)):
        model(input_ids, labels=input_ids, use_cache=False).loss.backward()
    return {n: p.grad.clone() for n, p in model.named_parameters() if p.requires_grad}, len(calls)


def assert_recomputes(model, expected):
    grads, runs = step(model)
    assert runs == 2
    torch.testing.assert_close(grads, expected, rtol=0, atol=0)


def llama():
    return zoo.small_model("llama", attention_dropout=0.3).train()


def switch(model, action, **options):
    old = getattr(model, f"gradient_checkpointing_{action}")
    getattr(model, f"activation_checkpointing_{action}", old)(*options.values())


def test_arguments_results_and_dropout():
    layer, x = nn.Sequential(nn.Linear(8, 8), nn.Dropout(), nn.Linear(8, 8)), torch.randn(4, 8)

    def fn(x, *, fn, use_reentrant, debug):  # names that the checkpoint functions take themselves
        return {"out": layer(x) * fn + debug, "flag": use_reentrant}

    results = []
    for call in (fn, functools.partial(compat.recompute, fn)):
        torch.manual_seed(0)
        out = call(x, fn=3.0, use_reentrant="mine", debug=torch.ones(8))
        assert out["flag"] == "mine"
        results.append(
            (torch.autograd.grad(out["out"].sum(), [*layer.parameters()]), torch.rand(1))
        )
    torch.testing.assert_close(*results, rtol=0, atol=0)
    with pytest.raises(TypeError, match="module or a function"):
        compat.recompute(x, layer)


@pytest.mark.slow
def test_recompute_compiles_whole():
    layer, x = nn.Sequential(nn.Linear(8, 8), nn.GELU()), torch.randn(4, 8)
    recompute = compat.recompute
    compiled = torch.compile(lambda x: recompute(layer, x), backend="aot_eager", fullgraph=True)
    grads = [torch.autograd.grad(f(x).sum(), layer[0].weight) for f in (layer, compiled)]
    torch.testing.assert_close(*grads)


@pytest.mark.parametrize("model_type", ["llama", "qwen3_moe", "gpt_oss", "qwen3_next"])
def test_gradients_are_the_same_and_undo_restores_all(model_type):
    model = zoo.small_model(model_type, attention_dropout=0.3).train()
    expected, runs = step(model)
    attributes = [set(vars(module)) for module in model.modules()]
    with compat.enable_recompute(model):
        assert_recomputes(model, expected)
    assert runs == step(model)[1] == 1
    assert [set(vars(module)) for module in model.modules()] == attributes


def test_two_handles_can_be_undone_in_the_order_that_they_were_made():
    model = llama()
    for handle in [compat.enable_recompute(model), compat.enable_recompute(model)]:
        handle.undo()
    assert step(model)[1] == 1


@pytest.mark.parametrize("is_lora_first", [True, False])
def test_adapters_behind_frozen_inputs_get_their_gradients(is_lora_first):
    model, reference = llama(), llama()
    if not is_lora_first:
        compat.enable_recompute(model)
    for net in (model, reference):
        torch.manual_seed(0)
        compat.apply_lora(net, "all-linear")
        as_if_trained(net)
    if is_lora_first:
        compat.enable_recompute(model)
    expected, _ = step(reference)
    assert all(grad.any() for grad in expected.values())
    assert_recomputes(model, expected)
    with compat.disable_input_dtype_casting(model):
        assert_recomputes(model, expected)


def test_peft_s_adapters_too():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["q_proj"], lora_dropout=0.2, init_lora_weights=False)
    model = peft.get_peft_model(llama(), config).train()
    expected, _ = step(model)
    compat.enable_recompute(model)
    assert_recomputes(model, expected)


def test_our_patches_leave_transformers_own_checkpointing_on():
    model = llama()
    compat.apply_lora(model, "all-linear")
    expected, _ = step(as_if_trained(model))
    switch(model, "enable", options={"use_reentrant": False})
    with compat.disable_input_dtype_casting(model):
        assert_recomputes(model, expected)


def test_transformers_switch_keeps_working():
    model = llama()
    expected, _ = step(model)
    compat.enable_recompute(model)
    switch(model, "disable")
    assert step(model)[1] == 1
    switch(model, "enable")  # as Trainer does
    assert model.model.layers[0]._gradient_checkpointing_func is compat.recompute
    assert_recomputes(model, expected)
    switch(model, "enable", options={"use_reentrant": False, "determinism_check": "none"})
    assert model.model.layers[0]._gradient_checkpointing_func is not compat.recompute


@pytest.mark.parametrize("how", ["instance", "class", "around"])
def test_a_layer_whose_forward_was_replaced(how, monkeypatch):
    model = llama()
    expected, _ = step(model)
    layer = model.model.layers[0]
    original = type(layer).forward
    bare = original.__wrapped__ if "checkpoint" in original.__code__.co_name else original
    if how == "class":
        monkeypatch.setattr(type(layer), "forward", bare)
    else:
        layer.forward = types.MethodType(bare if how == "instance" else original, layer)
    compat.enable_recompute(model)
    assert_recomputes(model, expected)
    switch(model, "disable")
    assert step(model)[1] == 1


def test_custom_code_that_calls_torch_s_checkpoint_itself(monkeypatch):
    model = llama()
    expected, _ = step(model)
    old_setter = lambda self, module, value=False: None  # noqa: E731
    monkeypatch.setattr(type(model), "_set_gradient_checkpointing", old_setter)
    compat.enable_recompute(model)
    assert not model.model.gradient_checkpointing
    assert_recomputes(model, expected)
    with pytest.raises(ValueError, match="use_cache=False"):
        model(zoo.tokens()["input_ids"], use_cache=True)


def test_generation_copying_and_pickling_still_work():
    model = llama()
    generated = model.eval().generate(**zoo.tokens(), max_new_tokens=3)
    expected, _ = step(model.train())
    compat.enable_recompute(model)
    for copied in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_recomputes(copied, expected)
    assert torch.equal(model.eval().generate(**zoo.tokens(), max_new_tokens=3), generated)


def test_a_model_that_is_not_transformers():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2)
    x, calls, grads = torch.randn(2, 4, 8), [], []
    model.layers[0].linear1.register_forward_hook(lambda *_: calls.append(1))

    def run():
        torch.manual_seed(0)
        grads.append(torch.autograd.grad(model(x).square().sum(), [*model.parameters()]))

    with compat.enable_recompute(model), compat.enable_recompute(model):
        run()
    run()
    assert len(calls) == 2 + 1
    torch.testing.assert_close(*grads, rtol=0, atol=0)


def test_a_layer_that_is_both_adapted_and_recomputed():
    model, x = nn.Sequential(nn.Linear(8, 8)), torch.randn(4, 8)
    plain, handle = model(x), compat.enable_recompute(model)
    compat.apply_lora(model, "all-linear")
    adapted = as_if_trained(model)(x)
    handle.undo()
    assert torch.equal(model(x), adapted)
    compat.remove_lora(model)
    assert torch.equal(model(x), plain)
    assert "forward" not in vars(model[0])


def test_what_cannot_be_recomputed():
    with pytest.raises(ValueError, match="no list of layers"):
        compat.enable_recompute(nn.Linear(2, 2))
    with pytest.raises(NotImplementedError, match="cannot be checkpointed"):
        compat.enable_recompute(zoo.small_model("openai-gpt"))


def test_a_forward_that_is_replaced_afterwards_warns_if_it_no_longer_recomputes(recwarn):
    model = llama()
    compat.enable_recompute(model)
    layer = model.model.layers[0]
    original = type(layer).forward
    layer.forward = types.MethodType(original, layer)
    assert step(model)[1] == 2
    assert not [warning for warning in recwarn if "no longer" in str(warning.message)]
    if "checkpoint" in original.__code__.co_name:
        layer.forward = types.MethodType(original.__wrapped__, layer)
        with pytest.warns(UserWarning, match="LlamaDecoderLayer was replaced"):
            assert step(model)[1] == 1


@pytest.mark.parametrize(
    "call",
    [
        lambda block, x: compat.recompute(block, x),
        lambda block, x: compat.recompute(block.forward, x),
        lambda block, x: compat.recompute(lambda: block(x)),
        lambda block, x: compat.recompute(compat.recompute, block, x),
        lambda block, x: compat.enable_recompute(block) and block(x),
        pytest.param(
            lambda block, x: torch.compile(compat.recompute, backend="aot_eager")(block, x),
            marks=pytest.mark.slow,
        ),
    ],
    ids=["module", "method", "closure", "nested", "enabled", "compiled"],
)
def test_running_statistics_are_updated_once(call):
    plain, x = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Tanh()), torch.randn(4, 8)
    block = copy.deepcopy(plain)
    buffers = list(block.buffers())
    plain(x).square().sum().backward()
    call(block, x).square().sum().backward()
    torch.testing.assert_close(block.state_dict(), plain.state_dict())
    torch.testing.assert_close(block[0].weight.grad, plain[0].weight.grad)
    assert all(a is b for a, b in zip(block.buffers(), buffers, strict=True))


def test_another_buffer_that_is_written_twice_is_named():
    class Router(nn.Linear):
        def forward(self, x):
            self.tokens += len(x)
            return super().forward(x).tanh()

    router = Router(8, 8)
    router.register_buffer("tokens", torch.zeros(()))
    loss = compat.recompute(router, torch.randn(4, 8)).sum()
    with pytest.warns(UserWarning, match=r"Router\.tokens a second time"):
        loss.backward()
