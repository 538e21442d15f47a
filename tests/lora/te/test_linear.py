"""`use_te`, and LoRA on `te.Linear`, under real Transformer Engine."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import compat
from compat._selftest.cases.lora import BF16
from compat._selftest.cases.recipes import precision
from compat._selftest.suite import error
from tests.lora.models import as_if_trained, lora_weights, snapshot, two_blocks

pytestmark = [pytest.mark.gpu, pytest.mark.te]
both_backends = pytest.mark.parametrize("adapters", ["torch", "te"])


def te_layer(**options):
    torch.manual_seed(0)
    return compat.resolve("Linear")(128, 256, params_dtype=torch.bfloat16, **options)


def adapted(layer, **options):
    compat.apply_lora(layer, "all-linear", **options)
    return as_if_trained(layer)


def update(layer, x, scaling=2):
    a, b = lora_weights(layer)
    return scaling * x.double() @ a.double().T @ b.double().T


@both_backends
@pytest.mark.parametrize("r", [1, 3, 8, 64])
@pytest.mark.parametrize("recipe", [None, "DelayedScaling", "Float8CurrentScaling"])
def test_the_update_is_exact_while_the_base_runs_in_the_recipe(adapters, r, recipe):
    plain, layer = te_layer(), adapted(te_layer(), r=r, alpha=2 * r, adapters=adapters)
    x, grad = torch.randn(4, 32, 128, **BF16).requires_grad_(), torch.randn(4, 32, 256, **BF16)
    with precision(recipe):
        out = layer(x)
    with precision(recipe):
        base = plain(x)
    assert (error(base, F.linear(x, plain.weight)) > 0.01) == bool(recipe) == layer.fp8
    expected = base.double() + update(layer, x)
    assert error(out, expected) < 0.007
    assert error(base, expected) > 0.1
    wanted = [x, *lora_weights(layer)]
    grads = (
        torch.autograd.grad(out, wanted, grad),
        torch.autograd.grad(expected, wanted, grad.double()),
    )
    assert max(map(error, *grads)) < 0.01


@both_backends
def test_delayed_scales_keep_following_the_data(adapters):
    model = adapted(two_blocks().to(**BF16), adapters=adapters)
    compat.use_te(model)
    recipe = compat.resolve("DelayedScaling")()
    for _ in range(2):
        with compat.adapt("autocast")(recipe=recipe):
            out = model(torch.randn(32, 32, **BF16))
        out.backward(torch.randn_like(out))
    for direction in ("scaling_fwd", "scaling_bwd"):
        assert model[1].up.fp8_meta[direction].scale[0] > 2


class TorchGemms(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.count += op.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.addmm)
        return op(*args, **(kwargs or {}))


@pytest.mark.parametrize(("adapters", "on_torch"), [("te", 0), ("torch", 6)])
def test_which_gemms_run_on_torch(adapters, on_torch):
    layer, x = adapted(te_layer(), adapters=adapters), torch.randn(32, 128, **BF16)
    with TorchGemms() as gemms:
        layer(x.requires_grad_()).sum().backward()
    assert gemms.count == on_torch
    assert all(tensor.grad.any() for tensor in (x, *lora_weights(layer)))


@both_backends
def test_keywords_and_tuples_pass_through(adapters):
    plain, x = te_layer(return_bias=True), torch.randn(32, 128, **BF16)
    layer = adapted(te_layer(return_bias=True), adapters=adapters)
    with precision("Float8CurrentScaling"):
        out, bias = layer(inp=x, is_first_microbatch=True)
        assert error(out, plain(x)[0] + update(layer, x)) < 0.007
        layer.weight.data.zero_()
        assert torch.equal(layer(x, is_first_microbatch=False)[0], out)  # from TE's cached weight
    assert bias.data_ptr() == layer.bias.data_ptr()


@both_backends
def test_fp8_weights_inputs_and_outputs(adapters):
    recipe, x = compat.resolve("DelayedScaling")(), torch.randn(32, 128, **BF16)
    with compat.adapt("quantized_model_init")(recipe=recipe):
        plain, layer = te_layer(), adapted(te_layer(), adapters=adapters)
        source = compat.resolve("Linear")(128, 128, params_dtype=torch.bfloat16)
    assert type(lora_weights(layer)[0]) is nn.Parameter
    with compat.adapt("autocast")(recipe=recipe):
        quantized = source(x, fp8_output=True)
        out, base = layer(quantized, fp8_output=True), plain(quantized, fp8_output=True)
    assert error(out, base.dequantize() + update(layer, quantized.dequantize())) < 0.007
    out.sum().backward()
    assert lora_weights(layer)[0].grad.any()


@both_backends
@pytest.mark.parametrize("split", [None, {"q": 192, "k": 64}])
def test_merging_also_refreshes_tes_cached_weight(adapters, split):
    layer = adapted(te_layer(parameters_split=split), adapters=adapters)
    x = torch.randn(32, 128, **BF16)
    expected = layer(x)
    with precision("Float8CurrentScaling"):
        layer(x, is_first_microbatch=True)
        compat.merge_lora(layer)
        assert error(layer(x, is_first_microbatch=False), expected) < 0.06
    assert error(layer(x), expected) < 0.01


@both_backends
def test_an_adapter_trained_on_te_loads_on_torch_and_back(adapters, tmp_path):
    model, x = two_blocks().to(**BF16), torch.randn(32, 32, **BF16)
    compat.use_te(model)
    report = compat.apply_lora(model, "all-linear", adapters=adapters)
    assert {(layer.base, layer.adapters) for layer in report.layers} == {("te.Linear", adapters)}
    compat.save_adapter(as_if_trained(model), tmp_path)
    assert all(key.endswith(".weight") for key in load_file(tmp_path / "adapter_model.safetensors"))
    plain, again = two_blocks(), two_blocks().to(**BF16)
    compat.load_adapter(plain, tmp_path)
    assert error(model(x).cpu(), plain(x.cpu().float())) < 0.015
    compat.use_te(again)
    compat.load_adapter(again, tmp_path, adapters=adapters)
    assert torch.equal(again(x), model(x))


@both_backends
def test_fp32_adapters_over_an_fp16_base(adapters):
    plain, x = te_layer().half(), torch.randn(32, 128, **BF16).half()
    layer = adapted(te_layer().half(), adapters=adapters)
    with torch.autocast("cuda", torch.bfloat16):
        assert layer(x).dtype == torch.bfloat16
    out = layer(x)
    assert out.dtype == torch.float16
    assert error(out, plain(x) + update(layer, x)) < 0.002
    out.sum().backward()
    assert lora_weights(layer)[0].grad.dtype == torch.float32


def test_adapters_on_te_take_only_plain_layers():
    with pytest.raises(NotImplementedError, match="use adapters='auto'"):
        compat.apply_lora(compat.resolve("LayerNormLinear")(32, 32), "all-linear", adapters="te")


def test_use_te_keeps_parameters_results_and_gradients_and_can_be_undone():
    model, x = two_blocks().to(**BF16), torch.randn(2, 16, 32, **BF16)
    plain, parameters = copy.deepcopy(model), list(model.parameters())
    before = snapshot(model)
    with compat.use_te(model, exclude="1.down") as conversion:
        assert conversion.converted == ("0.up", "0.down", "1.up")
        assert (type(model[0].up), type(model[1].down)) == (compat.resolve("Linear"), nn.Linear)
        assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
        assert model[0].down.bias is None
        assert error(model(x), plain(x)) < 0.01
        grads = [torch.autograd.grad(m(x), list(m.parameters()), x) for m in (model, plain)]
        assert max(map(error, *grads)) < 0.02
        with precision("DelayedScaling"):
            assert 0.01 < error(model(x), plain(x)) < 0.1
        assert "0.up._extra_state" in model.state_dict()
    assert snapshot(model)[1] == before[1]
    assert type(model[0].up) is nn.Linear
    assert not hasattr(model[0].up, "fp8_meta")
    assert list(model.state_dict()) == list(plain.state_dict())
    assert torch.equal(model(x), plain(x))


def test_undoing_use_te_keeps_an_adapter():
    model, x = two_blocks().to(**BF16), torch.randn(16, 32, **BF16)
    with compat.use_te(model):
        expected = adapted(model)(x)
        with pytest.raises(ValueError, match=r"no nn\.Linear to convert"):
            compat.use_te(model)
    assert error(model(x), expected) < 0.01 < error(two_blocks().to(**BF16)(x), expected)


def test_use_te_goes_on_past_a_layer_that_it_must_leave():
    linear = partial(nn.Linear, **BF16)
    model = nn.Sequential(linear(32, 712), nn.MultiheadAttention(32, 2, **BF16), linear(32, 32))
    with pytest.warns(UserWarning, match="leaves 2 of 3 layers.*712 x 32"):
        conversion = compat.use_te(model)
    assert (conversion.converted, list(conversion.skipped)) == (("2",), ["0", "1.out_proj"])


def test_use_te_refuses_a_model_on_the_cpu():
    with pytest.raises(NotImplementedError, match="move the model first"):
        compat.use_te(two_blocks())


@pytest.mark.parametrize("by_hand", [False, True], ids=["to_empty", "as Automodel does"])
def test_te_s_adapters_start_on_the_meta_device(by_hand, dirty_memory):
    def patched(device):
        model = two_blocks().to(device)
        torch.manual_seed(1)
        compat.apply_lora(model, ["up", "down"], adapters="te")
        return model

    model, expected = patched("meta"), patched("cuda")
    if by_hand:
        for module in model.modules():
            for name, old in module.named_parameters(recurse=False):
                new = torch.empty_like(old, device="cuda")
                module._parameters[name] = torch.nn.Parameter(new, old.requires_grad)
            getattr(module, "init_lora_weights", bool)("xavier")
    else:
        model.to_empty(device="cuda")
    base = {key: value for key, value in expected.state_dict().items() if "lora" not in key}
    model.load_state_dict(base, strict=False)
    x = torch.randn(16, 32, device="cuda")
    for each in (model, expected):
        each(x).square().sum().backward()
    for ours, theirs in zip(model.parameters(), expected.parameters(), strict=True):
        torch.testing.assert_close((ours, ours.grad), (theirs, theirs.grad))
