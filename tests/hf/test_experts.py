"""`use_experts` on every family that goes through transformers' registry."""

import copy
import inspect
import types

import pytest
import torch
import transformers

import compat
from compat._backends.integrations.transformers import converting as hook
from tests.hf import zoo
from tests.hf.test_fsdp_ranks import assert_trains_as, mesh
from tests.lora.models import as_if_trained
from tests.ranks import on_two_ranks

pytest.importorskip("transformers.integrations.moe")
IS_5_0 = transformers.__version__.startswith("5.0.")
IDS = zoo.tokens()["input_ids"]
# Their activation, or their norm after each expert, is none that the kernels have.
UNFUSED = {"ergo", "inkling2_text", "inkling2_loop_text"}


def moe_types():
    def has_experts(model_type):
        fields = inspect.signature(transformers.CONFIG_MAPPING[model_type].__init__).parameters
        return any("expert" in name for name in fields)

    misrouted = {"hunyuan_v1_moe", "phimoe"} if IS_5_0 else set()
    refused = pytest.mark.xfail(raises=compat.Error, reason="passes a weight for every expert")
    return [
        pytest.param(model_type, marks=refused if model_type in misrouted else ())
        for model_type in zoo.decoder_only_types()
        if has_experts(model_type)
    ]


def moe(model_type="qwen3_moe", **fields):
    model = zoo.small_model(model_type, initializer_range=0.1, **fields)
    model.set_experts_implementation("eager")
    return model


def experts_in(model):
    return [module for module in model.modules() if hasattr(module, "is_transposed")]


def step(model, forward=None):
    model.zero_grad()
    logits = (model if forward is None else forward)(IDS, use_cache=False).logits
    logits.square().mean().backward()
    grads = {name: param.grad for name, param in model.named_parameters() if param.requires_grad}
    return logits, {name: grad for name, grad in grads.items() if grad is not None and grad.any()}


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("model_type", moe_types())
def test_every_family_gives_its_eager_results_and_has_its_activation_recognized(model_type):
    try:
        model = moe(model_type)
        expected = step(model)
    except Exception as error:
        pytest.skip(repr(error))
    if not experts_in(model):
        pytest.skip("has no experts in the registry")
    with compat.use_experts(model) as handle:
        assert len(handle.converted) == len(experts_in(model))
        assert_close(step(model), expected)
    reasons = compat.use_experts(model.half(), backend="triton").unfused.values()
    assert all("sizes" in reason for reason in reasons) == (model_type not in UNFUSED), reasons


@pytest.mark.parametrize("model_type", ["mixtral", "gpt_oss"])
def test_a_real_module_on_the_kernels(model_type):
    module = experts_in(moe(model_type))[0]
    x, (weights, index) = 30 * torch.randn(9, 64).half(), torch.rand(9, 4).topk(2)
    expected = module.half().float()(x.float(), index, weights)
    assert not compat.use_experts(module.half(), backend="triton").unfused
    assert (module(x, index, weights) - expected).norm() < 2e-3 * expected.norm()


def test_an_activation_that_changes_is_looked_at_again():
    module = experts_in(moe())[0]
    inputs = (torch.randn(9, 64), *reversed(torch.rand(9, 4).topk(2)))

    def clamped(self, gate_up):
        gate, up = gate_up.chunk(2, -1)
        return self.act_fn(gate) * up.clamp(max=500)

    def reasons():
        return list(
            compat.use_experts(copy.deepcopy(module).half(), backend="triton").unfused.values()
        )

    for act_fn, is_known in [
        (torch.nn.GELU(), True),
        (torch.nn.GELU("tanh"), True),
        (torch.nn.Mish(), False),
        (torch.nn.PReLU(init=0.0), False),  # a ReLU, until it trains
    ]:
        module.act_fn = act_fn
        expected = module(*inputs)
        with compat.use_experts(module):
            torch.testing.assert_close(module(*inputs), expected)
        assert bool(reasons()) != is_known
    module.act_fn, module._apply_gate = torch.nn.SiLU(), types.MethodType(clamped, module)
    assert reasons() == ["its activation is none that the kernels have"]


def test_the_choice_is_undone_and_never_saved(tmp_path):
    model = moe()
    with compat.use_experts(model):
        assert model.config._experts_implementation == "compat"
        model.save_pretrained(tmp_path)
    assert model.config._experts_implementation == "eager"
    assert "compat" not in (tmp_path / "config.json").read_text()
    assert_close(step(transformers.AutoModelForCausalLM.from_pretrained(tmp_path)), step(model))


@pytest.mark.slow
def test_by_name(tmp_path):
    model = moe()
    model.save_pretrained(tmp_path)
    compat.use_experts()
    try:
        load = transformers.AutoModelForCausalLM.from_pretrained
        loaded = load(tmp_path, experts_implementation="compat")
    except ValueError:
        assert transformers.__version__.split(".")[1] in "0123456"
        return
    assert experts_in(loaded)[0].config._experts_implementation == "compat"
    assert_close(step(loaded, torch.compile(loaded, backend="eager")), step(model))


def adapted():
    model = moe(num_hidden_layers=2).train()
    compat.apply_lora(model, ["experts", "q_proj"], r=4)
    return as_if_trained(model)


def plain():
    model = moe(num_hidden_layers=2).train()
    compat.use_experts(model)
    return model


@pytest.mark.slow
@pytest.mark.parametrize("build", [plain, adapted])
def test_generation_recomputation_and_compiling(build):
    model = build()
    expected = step(model)
    with compat.enable_recompute(model):
        assert_close(step(model), expected)
    for module in experts_in(model):
        module.compile(fullgraph=True, backend="aot_eager")
    assert_close(step(model), expected)
    model = build().eval()
    options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    generated = model.generate(IDS, max_new_tokens=3, min_new_tokens=3, **options)
    assert_close(torch.stack(generated.logits, 1), model(generated.sequences).logits[:, -4:-1])


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_two_handles_leave_no_trace_in_either_order(order):
    model = moe()
    before = [set(vars(module)) for module in model.modules()]
    handles = [compat.use_experts(model, backend="torch"), compat.use_experts(model)]
    handles[order[0]].undo()
    assert model.config._experts_implementation == "compat"
    handles[order[1]].undo()
    assert model.config._experts_implementation == "eager"
    assert [set(vars(module)) for module in model.modules()] == before


def test_it_still_compiles_whole_once_its_adapters_are_merged():
    model, inputs = plain(), (torch.randn(9, 64), *reversed(torch.rand(9, 4).topk(2)))
    compat.apply_lora(model, ["experts"], r=4)
    compat.merge_lora(model)
    module = experts_in(model)[0]
    assert_close(torch.compile(module, fullgraph=True, backend="eager")(*inputs), module(*inputs))


def run_unpickled(model, expected):
    assert_close(model(IDS).logits, expected)


@pytest.mark.slow
def test_a_pickled_model_runs_in_another_process():
    model = plain().requires_grad_(False)
    on_two_ranks(run_unpickled, model, model(IDS).logits)


def sharded(build):
    reference, model = build(), build()
    compat.apply_fsdp(model, mesh=mesh())
    assert_trains_as(model, reference)


@pytest.mark.slow
@pytest.mark.parametrize("build", [plain, adapted])
def test_fsdp(build):
    on_two_ranks(sharded, build)


def test_bad_input():
    with pytest.raises(ValueError, match="no experts"):
        compat.use_experts(zoo.small_model("llama"))
    model = moe()
    with pytest.raises(ValueError, match="names no backend"):
        compat.use_experts(model, backend="cutlass")
    with pytest.raises(NotImplementedError, match="needs an NVIDIA GPU"):
        compat.use_experts(model.bfloat16(), backend="cublaslt")
    assert model.config._experts_implementation == "eager"


def test_layers_that_share_a_config_change_it_once(monkeypatch):
    """Undoing one change for each layer would take quadratic time."""
    model, owners, real = moe(), [], hook.set_attribute
    monkeypatch.setattr(hook, "set_attribute", lambda *args: owners.append(args[0]) or real(*args))
    assert len(compat.use_experts(model).converted) > 1
    assert sum(owner is model.config for owner in owners) == 1
