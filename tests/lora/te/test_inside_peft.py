"""`register_peft_layers`: our layers under PEFT's own calls."""

import pytest
import torch
from torch import nn

import compat
from compat._selftest.cases.lora import (
    LEAVES,
    Reference,
    build,
    call,
    results,
    sample,
    trained,
    with_large_updates,
)
from compat._selftest.cases.recipes import precision
from compat._selftest.suite import error

peft = pytest.importorskip("peft")
pytestmark = [pytest.mark.gpu, pytest.mark.te]


def holding(kind, *arguments):
    return nn.ModuleDict({"layer": build(kind, *arguments)})


def config(**options):
    chosen = peft.LoraConfig(**{"target_modules": ["layer"], "lora_alpha": 16, **options})
    compat.register_peft_layers(chosen)
    return chosen


def tuned(kind, *arguments, **options):
    return with_large_updates(peft.get_peft_model(holding(kind, *arguments), config(**options)))


@pytest.mark.parametrize("kind", LEAVES)
def test_peft_and_apply_lora_compute_the_same_and_read_each_other_s_files(kind, tmp_path):
    theirs, ours, x = tuned(kind, use_rslora=True), holding(kind), sample(kind)
    theirs.save_pretrained(tmp_path / "peft")
    compat.load_adapter(ours, tmp_path / "peft", dtype=torch.float32)
    assert error(call(theirs.layer, x), Reference(16 / 8**0.5)(ours.layer, x)) < 0.01
    found = [results(call, model.layer, x) for model in (theirs, ours)]
    torch.testing.assert_close(*found, rtol=0, atol=0)

    compat.save_adapter(ours, tmp_path / "ours")
    saved = peft.LoraConfig.from_pretrained(tmp_path / "ours")
    with compat.register_peft_layers(saved):
        loaded = peft.PeftModel.from_pretrained(holding(kind), tmp_path / "ours", config=saved)
    assert not saved._custom_modules
    assert torch.equal(call(loaded.layer, x), found[0]["out"])


@pytest.mark.parametrize("recipe", [None, "Float8CurrentScaling"])
@pytest.mark.parametrize("kind", LEAVES)
def test_peft_s_switches_and_merges(kind, recipe):
    def out(model):
        with precision(recipe):
            return call(model.layer, sample(kind))

    model, base, bound = tuned(kind, recipe), out(holding(kind, recipe)), 0.12 if recipe else 0.02
    expected = out(model)
    assert error(base, expected) > 0.3
    with model.disable_adapter():
        assert torch.equal(out(model), base)
    model.merge_adapter()
    assert error(out(model), expected) < bound
    model.unmerge_adapter()
    assert torch.equal(out(model), expected)
    model.add_adapter("second", config(r=2))
    model.set_adapter("second")
    assert error(out(model), base) < bound
    model.set_adapter("default")
    model.delete_adapter("second")
    merged = model.merge_and_unload()
    assert type(merged.layer) is compat.resolve(kind)
    assert list(merged.state_dict()) == list(holding(kind).state_dict())
    assert error(out(merged), expected) < bound


@pytest.mark.parametrize("kind", LEAVES)
def test_peft_s_switch_for_input_casting(kind):
    model, x = tuned(kind), sample(kind)  # with PEFT's FP32 adapters
    expected = call(model.layer, x)
    with pytest.importorskip("peft.helpers").disable_input_dtype_casting(model):
        with pytest.raises(TypeError, match="Input casting is disabled"):
            call(model.layer, x)
        with torch.autocast("cuda", torch.bfloat16):
            assert error(call(model.layer, x), expected) < 0.01


def test_with_no_config_saved_adapters_get_our_layers_too(tmp_path):
    def two():
        return nn.ModuleDict({"layer": build("Linear"), "mlp": build("LayerNormMLP")})

    ours, create = trained(two(), "mlp"), peft.LoraModel._create_new_module
    compat.save_adapter(ours, tmp_path)
    with compat.register_peft_layers():
        model = peft.get_peft_model(two(), peft.LoraConfig(target_modules=["layer"]))
        model.load_adapter(tmp_path, "second")
    model.set_adapter("second")
    assert error(model.mlp(sample()), ours.mlp(sample())) < 0.01
    assert peft.LoraModel._create_new_module is create


def test_peft_s_dropout_and_initializations():
    model, x = tuned("LayerNormLinear", lora_dropout=0.5), sample()
    assert error(model.train().layer(x), model.layer(x)) > 0.2
    assert torch.equal(model.eval().layer(x), model.layer(x))
    for init, has_effect in ((True, False), ("gaussian", False), (False, True)):
        model = peft.get_peft_model(holding("Linear"), config(init_lora_weights=init))
        assert torch.equal(model.layer(x), model.layer.base_layer(x)) != has_effect


@pytest.mark.parametrize("kind", ["LayerNormLinear", "LayerNormMLP"])
def test_an_adapter_that_stock_peft_trained_on_a_fused_module_is_refused(kind, tmp_path):
    pytest.importorskip("peft.tuners.lora.te")
    stock = peft.get_peft_model(holding(kind), peft.LoraConfig(target_modules=["layer"]))
    stock.save_pretrained(tmp_path)
    with pytest.raises(NotImplementedError, match=r"stock PEFT.*no update of the weight"):
        compat.load_adapter(holding(kind), tmp_path)
    with pytest.raises(NotImplementedError, match=r"stock PEFT.*no update of the weight"):
        peft.PeftModel.from_pretrained(holding(kind), tmp_path, config=config())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"use_dora": True}, "use_dora=True"),
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"target_modules": "all-linear"}, "finds none of TE's modules"),
        ({"rank_pattern": {"fc2": 2}}, "fc2 of .* a rank or alpha of its own"),
    ],
)
def test_options_that_we_lack_are_refused_by_name(options, message):
    with pytest.raises(NotImplementedError, match=message):
        tuned("LayerNormMLP", **options)
