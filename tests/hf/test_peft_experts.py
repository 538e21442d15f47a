"""PEFT's LoRA on experts under `use_experts`, against PEFT without it."""

import copy
import pickle

import peft
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import compat
from tests.hf import zoo
from tests.hf.test_experts import IDS, assert_close, experts_in, moe, step
from tests.hf.test_experts_lora import BOTH, base, logits, reads_the_present_layout

pytestmark = reads_the_present_layout


def llama4():
    return zoo.small_model("llama4_text", num_hidden_layers=2, initializer_range=0.1)


def lora_config(**options):
    usual = {"r": 3, "lora_alpha": 5, "target_modules": ["q_proj"], "target_parameters": BOTH}
    return peft.LoraConfig(init_lora_weights=False, **usual | options)


def with_peft(model, **options):
    if options.get("target_modules") == "all-linear" and peft.__version__.startswith("0.19."):
        pytest.skip("this PEFT takes the word for a set of letters on an MoE model")
    torch.manual_seed(1)
    return peft.get_peft_model(model, lora_config(**options))


class NoMergedWeight(TorchDispatchMode):
    """Fails on any new tensor in the shape of a stacked weight: a merged one, or its gradient."""

    def __init__(self, model):
        super().__init__()
        weights = (p for name, p in model.named_parameters() if "lora_" not in name)
        self.shapes = {tuple(sorted(weight.shape)) for weight in weights if weight.ndim == 3}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        out = func(*args, **kwargs or {})
        if isinstance(out, torch.Tensor) and not func.is_view:
            assert tuple(sorted(out.shape)) not in self.shapes, f"{func} forms {out.shape}"
        return out


def folded_step(model):
    with NoMergedWeight(model):
        return step(model)


@pytest.mark.parametrize("is_line_first", [True, False], ids=["before", "after"])
@pytest.mark.parametrize("model_type", ["qwen3_moe", "gpt_oss", "nemotron_h", "llama4"])
def test_the_line_gives_peft_s_results_and_forms_no_weight(model_type, is_line_first):
    build = llama4 if model_type == "llama4" else lambda: base(model_type)
    targets = ["experts.up_proj", BOTH[1]] if model_type == "nemotron_h" else BOTH
    stock = with_peft(build(), target_parameters=targets)
    expected = step(stock)
    with pytest.raises(AssertionError, match="forms"):
        folded_step(copy.deepcopy(stock))
    model = build()
    if not is_line_first:
        model = with_peft(model, target_parameters=targets)
    with compat.use_experts(model) as handle:
        if is_line_first:
            model = with_peft(model, target_parameters=targets)
        assert_close(folded_step(model), expected)
        assert not any("PEFT" in why for why in handle.unfused.values())
        assert set(model.state_dict()) == set(stock.state_dict())
    assert torch.equal(logits(model), logits(stock))


@pytest.mark.parametrize(
    "options",
    [
        {"target_parameters": BOTH[:1]},
        {"target_parameters": BOTH[1:], "use_rslora": True},
        {"rank_pattern": {"experts.down_proj": 5}, "alpha_pattern": {"experts.gate_up_proj": 1}},
        {"target_modules": "all-linear", "target_parameters": None},
        {"target_modules": ["embed_tokens"], "target_parameters": [*BOTH, "gate.weight"]},
        {"modules_to_save": ["lm_head", "input_layernorm"]},
    ],
    ids=["up", "down-rslora", "patterns", "all-linear", "embedding-router", "modules_to_save"],
)
def test_peft_s_options_and_files(options, tmp_path):
    stock = with_peft(base(), **options)
    stock.save_pretrained(tmp_path / "stock")
    with compat.use_experts(model := base()):
        model = peft.PeftModel.from_pretrained(model, tmp_path / "stock", is_trainable=True)
        assert_close(folded_step(model), step(stock))
        model.save_pretrained(tmp_path / "ours")
        merged = model.merge_and_unload()
        torch.testing.assert_close(merged.state_dict(), stock.merge_and_unload().state_dict())
    files = [tmp_path / name / "adapter_model.safetensors" for name in ("stock", "ours")]
    assert files[0].read_bytes() == files[1].read_bytes()


def test_several_adapters_and_their_switches():
    def outputs(model):
        try:
            torch.manual_seed(2)
            model.add_adapter("other", lora_config(r=2))
        except ValueError:
            pytest.skip("this PEFT takes one adapter on parameters")
        results = [step(model)]
        for names in ("other", ["default", "other"]):
            model.base_model.set_adapter(names)
            results.append(step(model))
        with model.disable_adapter():
            results.append(logits(model))
        model.merge_adapter()
        results.append(logits(model))
        model.unmerge_adapter()
        return [*results, logits(model)]

    expected = outputs(with_peft(base()))
    with compat.use_experts(model := with_peft(base())):
        assert_close(outputs(model), expected)
        folded_step(model)
        with pytest.raises(ValueError, match="mixed"):
            model.eval()(IDS, adapter_names=["default", "other"])


def test_what_cannot_fold_stays_right_and_the_handle_says_so():
    options = {"target_parameters": [*BOTH, "experts.down_proj_bias"]}
    expected = step(with_peft(base("gpt_oss"), **options))
    with compat.use_experts(model := base("gpt_oss").half(), backend="triton") as handle:
        assert not handle.unfused
        model = with_peft(model, **options)
        assert list(handle.unfused) == list(handle.converted)
        assert all("PEFT forms its merged down_proj_bias" in why for why in handle.unfused.values())
    with compat.use_experts(model := with_peft(base("gpt_oss"), **options)):
        assert_close(folded_step(model), expected)


@pytest.mark.parametrize("rows", [5, 2**14], ids=["one-node", "two-nodes"])
@pytest.mark.parametrize(
    ("options", "is_fused"),
    [
        ({}, True),
        ({"use_rslora": True, "bias": "all"}, True),
        ({"use_dora": True}, False),
        ({"lora_bias": True}, False),
        ({"lora_dropout": 0.5}, False),
    ],
)
def test_peft_s_linear_layers(options, is_fused, rows):
    def results():
        torch.manual_seed(0)
        out = layer(x)
        trained = [p for p in layer.parameters() if p.requires_grad]
        return type(out.grad_fn), [out, *torch.autograd.grad(out.square().mean(), [x, *trained])]

    model = with_peft(moe(attention_bias=True), target_parameters=None, **options).train()
    layer, x = model.model.model.layers[0].self_attn.q_proj, torch.randn(rows, 64).requires_grad_()
    node, expected = results()
    with compat.use_experts(model):
        assert (results()[0] is not node) == is_fused
        assert_close(results()[1], expected)
        calls = []
        layer.lora_A["default"].register_forward_hook(lambda *_: calls.append(1))
        assert results()[0] is node
        assert calls


def test_undoing_restores_peft_and_other_models_keep_its_path():
    classes = (peft.tuners.lora.layer.ParamWrapper, peft.tuners.lora.Linear)
    before = [dict(vars(cls)) for cls in classes]
    other = with_peft(base())
    expected = logits(other)
    with compat.use_experts(base()):
        assert torch.equal(logits(other), expected)
    assert [dict(vars(cls)) for cls in classes] == before


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_folds_after_the_original_is_undone(clone):
    with compat.use_experts(model := with_peft(base())):
        twin = clone(model)
    assert_close(folded_step(twin), step(model))


@pytest.mark.parametrize(
    ("device", "dtype"),
    [
        pytest.param("cpu", torch.float16, marks=pytest.mark.slow),  # in Triton's interpreter
        pytest.param("cuda", torch.bfloat16, marks=pytest.mark.gpu),
    ],
)
@pytest.mark.parametrize("format", [None, "nvfp4"])
@pytest.mark.parametrize("model_type", ["qwen3_moe", "gpt_oss"])
def test_on_the_kernels(model_type, format, device, dtype):
    def results(layer, x):
        out = layer(x, ids, weights.to(x.dtype))
        trained = [p for p in layer.parameters() if p.requires_grad]
        return [out, *torch.autograd.grad(out.float().square().sum(), [x, *trained])]

    model = base(model_type).to(device, dtype)
    handle = compat.use_experts(model, backend="triton", quantize=format)
    stock = base(model_type).to(device)
    stock.load_state_dict({k: compat.dequantize(v) for k, v in model.state_dict().items()})
    ours, theirs = (with_peft(net).model.model.layers[0].mlp.experts for net in (model, stock))
    theirs.load_state_dict({k: v for k, v in ours.state_dict().items() if "lora_" in k}, False)
    assert not handle.unfused
    x, (weights, ids) = torch.randn(24, 64).to(device, dtype), torch.rand(24, 4).to(device).topk(2)
    expected = results(theirs, x.float().requires_grad_())
    for actual, exact in zip(results(ours, x.requires_grad_()), expected, strict=True):
        assert (actual - exact).norm() < 4 * torch.finfo(dtype).eps * exact.norm()


@pytest.mark.parametrize("is_line_first", [True, False], ids=["before", "after"])
def test_quantized_experts_train_save_and_merge(is_line_first, tmp_path):
    model = base() if is_line_first else with_peft(base())
    handle = compat.use_experts(model, quantize="fp8")
    model = with_peft(model) if is_line_first else model
    stock = with_peft(base())
    stock.load_state_dict({k: compat.dequantize(v) for k, v in model.state_dict().items()})
    assert_close(step(model), step(stock))

    model.save_pretrained(tmp_path)
    stock.load_adapter(tmp_path, "default")
    assert_close(logits(stock), expected := logits(model))

    weights = [experts.down_proj for experts in experts_in(model)]
    model.merge_adapter()
    assert_close(logits(model), expected)
    model.unmerge_adapter()
    assert all(e.down_proj is w for e, w in zip(experts_in(model), weights, strict=True))
    assert_close(logits(model), expected)
    merged = model.merge_and_unload()
    handle.undo()
    torch.testing.assert_close(merged.state_dict(), stock.merge_and_unload().state_dict())


def test_undoing_quantization_leaves_what_peft_froze():
    with compat.use_experts(model := base(), quantize="fp8"):
        model = with_peft(model)
    assert all("lora_" in name for name, p in model.named_parameters() if p.requires_grad)


def test_a_merge_and_quantization_in_any_order():
    with compat.use_experts(base()):  # which keeps PEFT patched
        handle = compat.use_experts(model := with_peft(base()), quantize="fp8")
        expected = logits(model)
        model.merge_adapter()
        model.double().unmerge_adapter()
        assert experts_in(model)[0].down_proj.dtype == torch.float64
        model.float().merge_adapter()
        handle.undo()
        with pytest.raises(compat.Error, match="unmerge_adapter"):
            compat.use_experts(model, quantize="fp8")
        model.unmerge_adapter()
        assert_close(logits(model), expected)


def test_a_patched_class_and_another_implementation_are_reported(monkeypatch):
    expected = step(with_peft(base()))
    with compat.use_experts(model := with_peft(base())) as handle:
        cls = type(experts_in(model)[0])
        own = cls.forward
        monkeypatch.setattr(cls, "forward", lambda self, x, ids, w, **_: own(self, x, ids, w))
        assert_close(step(model), expected)
        assert "float32" in (why := handle.unfused[handle.converted[0]])
        assert "PEFT forms" in why
        model.config._experts_implementation = "eager"
        assert "another implementation" in handle.unfused[handle.converted[0]]


@pytest.mark.parametrize("reentrant", [True, False])
def test_recomputation_under_autocast(reentrant):
    def run(model):
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        model.enable_input_require_grads()
        with torch.autocast("cpu", torch.bfloat16):
            return step(model.train())

    expected_logits, expected = run(with_peft(base()))
    with compat.use_experts(model := with_peft(base())):
        actual_logits, grads = run(model)
    assert grads.keys() == expected.keys()
    assert (actual_logits - expected_logits).norm(dim=-1).median() < 0.3


@pytest.mark.slow
def test_layers_share_one_whole_graph():
    def record(graph, _):
        graphs.append(graph)
        return graph

    model, graphs = with_peft(base()), []
    model.enable_input_require_grads()
    expected = step(model)
    torch.compiler.reset()
    with compat.use_experts(model):
        for layer in model.model.model.layers:
            layer.compile(backend=record, fullgraph=True)
        assert_close(step(model), expected)
    assert len(graphs) == 1


def test_register_peft_layers_needs_no_te():
    config = lora_config(target_modules="all-linear", target_parameters=None)
    if compat.resolve("Linear", None):
        pytest.skip("TE is installed")
    expected = logits(with_peft(base(), target_modules="all-linear", target_parameters=None))
    with compat.register_peft_layers(), compat.register_peft_layers(config):
        model = base()
        torch.manual_seed(1)
        assert torch.equal(logits(peft.get_peft_model(model, config)), expected)
