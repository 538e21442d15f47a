"""`disable_input_dtype_casting`, judged by the casts that a tuner's layer carries out."""

import peft
import pytest
import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import nn
from torch.overrides import TorchFunctionMode

import compat
from compat._hf.casting import NEEDED_CASTS
from tests.hf import zoo

TARGET = {"target_modules": ["c_fc"]}
# These add tokens or wrap no layer that takes the hidden states.
NO_TUNER_LAYER = {
    "ADAPTION_PROMPT",
    "CARTRIDGE",
    "CPT",
    "MULTITASK_PROMPT_TUNING",
    "PREFIX_TUNING",
    "PROMPT_TUNING",
    "P_TUNING",
    "TRAINABLE_TOKENS",
}
OPTIONS = {
    "ADALORA": {"total_step": 10},
    "ADAMSS": {"r": 8, "num_subspaces": 2},
    "BOFT": {"boft_block_size": 4},
    "C3A": {"block_size": 16},
    "FOURIERFT": {"n_frequency": 16},
    "IA3": {"feedforward_modules": ["c_fc"]},
    "LN_TUNING": {"target_modules": ["input_layernorm"]},
    "POLY": {"task_type": "CAUSAL_LM"},
    "SHADOW": {"target_modules": None},
    "SUPERTUNING": {"r": 4},
    "VBLORA": {"vector_length": 16},
    "WAVEFT": {"n_frequency": 16},
}
TUNERS = sorted({kind.value for kind in peft.PeftType} - NO_TUNER_LAYER)
# On some release or on all, these never cast their input, so there is nothing to switch off.
NEVER_CAST = {
    "BEFT",
    "BOFT",
    "DELORA",
    "FROD",
    "GLORA",
    "LN_TUNING",
    "OSF",
    "PACA",
    "ROAD",
    "SHIRA",
}


class Casts(TorchFunctionMode):
    """Counts the tensors of the input's dtype and size that Python code casts to another dtype."""

    def __init__(self, dtype):
        super().__init__()
        self.dtype, self.count = dtype, 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func.__name__ in ("to", "type_as", "float", "type") and args[0].numel() == 2 * 12 * 64:
            self.count += args[0].dtype == self.dtype != result.dtype
        return result


def base(**fields):
    return zoo.small_model(
        "starcoder2", num_hidden_layers=2, intermediate_size=128, use_cache=False, **fields
    )


def tuned(name, folder=None, **options):
    config_class = peft.PEFT_TYPE_TO_CONFIG_MAPPING[name]
    if name == "XLORA":
        tuned("LORA").save_pretrained(folder)
        adapters = {"0": str(folder), "1": str(folder)}
        config = config_class(task_type="CAUSAL_LM", hidden_size=64, adapters=adapters)
    else:
        fields = config_class.__dataclass_fields__
        dropout = {key: 0.1 for key in fields if key == f"{name.lower()}_dropout"}
        config = config_class(**TARGET | dropout | OPTIONS.get(name, {}) | options)
    # Before PEFT 0.20, BOFT fails on a bias that it has to cast.
    return peft.get_peft_model(base(use_bias=name != "BOFT"), config).train()


def first_layer_and_its_call(model, name=None):
    """A tuner layer, and a call of it as in a real forward, on a 16-bit input under autocast."""
    layer = next(module for module in model.modules() if isinstance(module, BaseTunerLayer))
    calls, extra = [], {"task_ids": torch.zeros(2, dtype=torch.long)} if name == "POLY" else {}
    with layer.register_forward_pre_hook(lambda _, *call: calls.append(call), with_kwargs=True):
        model(input_ids=zoo.tokens()["input_ids"], **extra)
    (x, *args), kwargs = calls[-1]
    # FP16 differs from autocast's dtype too, which Poly casts to. Autocast's `cat` refuses it.
    dtype = torch.bfloat16 if name in ("ADAMSS", "SHADOW") else torch.float16
    x = type(x)(x.hidden.to(dtype), x.shadow.to(dtype)) if name == "SHADOW" else x.to(dtype)

    def call():
        torch.manual_seed(0)
        with torch.autocast("cpu"), Casts(dtype) as casts:
            out = layer.forward(x, *args, **extra | kwargs)
        return getattr(out, "shadow", out), casts.count

    return layer, call


def state(model):
    return [(set(vars(m)), vars(m).get("cast_input_dtype_enabled")) for m in model.modules()]


@pytest.mark.parametrize("name", TUNERS)
def test_every_tuner(name, tmp_path):
    model = tuned(name, tmp_path)
    layer, call = first_layer_and_its_call(model, name)
    (expected, casts), before = call(), state(model)
    with compat.disable_input_dtype_casting(model):
        out, casts_inside = call()
    assert casts or name in NEVER_CAST
    assert bool(casts_inside) == (type(layer).__module__ in NEEDED_CASTS)
    torch.testing.assert_close(out, expected, rtol=0.03, atol=0.01)
    assert state(model) == before
    torch.testing.assert_close(call(), (expected, casts), rtol=0, atol=0)


@pytest.mark.parametrize("options", [{}, {"use_dora": True}], ids=["lora", "dora"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_whole_training_step_keeps_its_dtypes_and_gradients(dtype, options):
    config = peft.LoraConfig(**TARGET, init_lora_weights=False, **options)
    model, input_ids = peft.get_peft_model(base().to(dtype), config), zoo.tokens()["input_ids"]
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]

    def step():
        with torch.autocast("cpu"):
            out = model(input_ids=input_ids, labels=input_ids)
        return out.logits, torch.autograd.grad(out.loss, trainable)

    expected = step()
    with compat.disable_input_dtype_casting(model):
        torch.testing.assert_close(step(), expected, rtol=0.02, atol=0.005)


def test_a_base_layer_s_own_cast_stays():
    class Precise(nn.Linear):
        def forward(self, x):
            self.seen = x.to(torch.float64).dtype
            return super().forward(x)

    model = peft.get_peft_model(nn.Sequential(Precise(4, 4)), peft.LoraConfig(target_modules=["0"]))
    with compat.disable_input_dtype_casting(model):
        model(torch.ones(4))
    assert model.base_model.model[0].base_layer.seen == torch.float64


def test_all_is_restored_after_nesting_and_after_an_exception():
    model = tuned("VERA")
    layer, call = first_layer_and_its_call(model)
    layer.cast_input_dtype_enabled = "the user's"
    before = state(model)

    def fail_inside():
        with compat.disable_input_dtype_casting(model):
            with compat.disable_input_dtype_casting(model):
                assert call()[1] == 0
            assert call()[1] == 0
            layer(torch.ones(3))

    with pytest.raises(RuntimeError, match=r"size|shapes"):
        fail_inside()
    assert state(model) == before
    assert call()[1] == 1


def test_a_model_that_was_compiled_before():
    model, seen = tuned("VERA"), []
    layer, _ = first_layer_and_its_call(model)
    layer.vera_dropout["default"].register_forward_pre_hook(lambda _, x: seen.append(x[0].dtype))
    compiled = torch.compile(lambda x: layer(x), backend="eager")
    x = torch.ones(2, 64, dtype=torch.bfloat16)
    with torch.autocast("cpu"):
        compiled(x)
        with compat.disable_input_dtype_casting(model):
            compiled(x)
        compiled(x)
    assert seen == [torch.float32, torch.bfloat16, torch.float32]


def test_our_own_adapters():
    model = nn.Sequential(nn.Linear(64, 64)).half()  # which gets FP32 adapters
    compat.apply_lora(model, "all-linear")
    x = torch.randn(2, 12, 64).half()

    def casts():
        with torch.autocast("cpu"), Casts(x.dtype) as counted:
            return model(x), counted.count

    assert casts()[1] == 1
    with compat.disable_input_dtype_casting(model):
        assert casts()[1] == 0
        with pytest.raises(TypeError, match="autocast"):
            model(x)
    assert casts()[1] == 1
    assert not any(isinstance(module, BaseTunerLayer) for module in model.modules())
