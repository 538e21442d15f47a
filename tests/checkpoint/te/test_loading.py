"""Saving and loading with real TE, checked by TE's own methods and by what the models compute."""

import pytest
import torch
from torch import nn

import compat
from compat._selftest.cases.checkpoints import (
    BF16,
    MODELS,
    OF_TE,
    ROWS,
    Case,
    Modules,
    held_by,
    linear,
    read_as_held,
    round_trip,
    te,
)
from compat._selftest.cases.recipes import forget_other_models
from compat._selftest.suite import assert_same, error
from compat._te import weights
from tests.checkpoint import older_forms
from tests.checkpoint.cases import CASES, RECORDED, case_of, expected_for

pytestmark = [pytest.mark.gpu, pytest.mark.te]
QUANTIZED = [name for name, case in CASES.items() if case.has_fp8_weights]


def weights_of(tensors):
    return {key: value for key, value in tensors.items() if not key.endswith(("_fwd", "_bwd"))}


@pytest.mark.parametrize("file", RECORDED, ids=lambda file: file.name)
def test_every_release_loads_what_every_release_wrote(file):
    case, expected = case_of(file), expected_for(file)
    model = case.build(seed=1)
    assert not compat.load_checkpoint(model, file).converted
    assert_same(held_by(model), expected)
    assert all(tensor.isfinite().all() for tensor in case.passes(model))
    forget_other_models()
    unquantized = case._replace(has_fp8_weights=False).build(seed=1)
    compat.load_checkpoint(unquantized, file)
    assert_same(held_by(unquantized), expected)


@pytest.mark.parametrize("case", OF_TE)
def test_the_selftests_cases(case):
    OF_TE[case](None)


@pytest.mark.parametrize("has_run", [False, True], ids=["new", "used"])
@pytest.mark.parametrize("name", [name for name in CASES if name not in MODELS])
def test_other_kinds_of_module_round_trip(name, has_run):
    round_trip(None, CASES[name], has_run)


@pytest.mark.parametrize("name", QUANTIZED)
def test_large_plain_weights_are_quantized_without_clipping(name, path):
    case, plain_case = CASES[name], CASES[name]._replace(recipe_name=None, has_fp8_weights=False)
    plain = plain_case.build(seed=0)
    torch.save({key: 8 * value for key, value in held_by(plain).items()}, path)
    compat.load_checkpoint(plain, path)
    model = case.used(seed=1)
    report = compat.load_checkpoint(model, path)
    assert any(change.startswith("bfloat16 to ") for change in report.converted.values())
    for key, values in weights_of(held_by(model)).items():
        assert not values.any() or error(values, held_by(plain)[key]) < 0.04


@pytest.mark.parametrize("source", ["delayed", "block", "rows"])
@pytest.mark.parametrize("target", ["current", "block", "rows"])
def test_weights_move_between_recipes(source, target, path):
    saved, case = Case(linear, source, True).used(seed=0), Case(linear, target, True)
    compat.save_checkpoint(saved, path)
    model = case.used(seed=1)
    report = compat.load_checkpoint(model, path)
    assert ("weight" in report.converted) == (
        (source, target) != ("delayed", "current") and source != target
    )
    x = torch.randn(ROWS, 144, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    y, gradient = case.passes(model, x)
    expected = nn.functional.linear(x, saved.weight.dequantize(), saved.bias)
    assert error(y, expected) < 0.07
    assert error(gradient, torch.autograd.grad(expected.float().sin().sum(), x)[0]) < 0.1


def test_a_delayed_scale_that_stays_is_widened_for_larger_weights(path):
    case = Case(linear, "delayed")
    model = case.used(seed=0)
    torch.save({"weight": 50 * model.weight.detach(), "bias": model.bias.detach()}, path)
    assert "the module's stay" in str(compat.load_checkpoint(model, path))
    x = torch.randn(ROWS, 144, device="cuda", dtype=torch.bfloat16)
    assert error(case.passes(model, x)[0], nn.functional.linear(x, model.weight, model.bias)) < 0.07


def test_the_cached_fp8_copy_of_a_weight_is_dropped(path):
    case = Case(linear, "current")
    model, other = case.build(seed=0), case.build(seed=1)
    compat.save_checkpoint(other, path)
    x = torch.randn(ROWS, 144, device="cuda", dtype=torch.bfloat16)
    with compat.adapt("autocast")(recipe=case.recipe):
        model(x, is_first_microbatch=True)
        compat.load_checkpoint(model, path)
        assert_same(model(x, is_first_microbatch=False), other(x))


def test_the_scales_are_saved_after_an_evaluation_in_bf16(path):
    model = CASES["delayed"].used(seed=0)
    before = held_by(model)
    with torch.no_grad():
        model(torch.randn(ROWS, 32, device="cuda", dtype=torch.bfloat16))
    assert not model.linear.get_extra_state().numel()
    compat.save_checkpoint(model, path)
    assert_same(read_as_held(path), before)
    recipe = compat.read_checkpoint(path).fp8["mlp"].recipe
    assert (recipe["name"], recipe["fp8_format"]) == ("DelayedScaling", "HYBRID")


def test_a_quantized_weight_records_its_amax_in_a_history_of_the_new_length(path):
    compat.save_checkpoint(Case(linear, "unusual", True).used(seed=0), path)
    model = Case(linear, "delayed", True).build(seed=1)
    compat.load_checkpoint(model, path)
    model.weight.quantize_(torch.full((160, 144), 3.0, device="cuda", dtype=torch.bfloat16))
    history = model.fp8_meta["scaling_fwd"].amax_history
    assert (len(history), history[0, 1].item()) == (3, 3.0)


def test_into_plain_torch_and_back(path):
    saved = Case(linear, "delayed", True).used(seed=0)
    compat.save_checkpoint(saved, path)
    plain = nn.Linear(144, 160, dtype=torch.bfloat16)
    report = compat.load_checkpoint(plain, path)
    assert report.converted["weight"] == "per_tensor e4m3 to bfloat16"
    assert "left out" in report.converted["_extra_state"]
    assert_same(dict(plain.state_dict()), weights_of(held_by(saved)))
    compat.save_checkpoint(plain, path)
    compat.load_checkpoint(model := linear(), path)
    assert_same(held_by(model), weights_of(held_by(saved)))


def test_the_state_of_another_module_is_refused_before_anything_changes(path):
    saved = CASES["delayed"].used(seed=0)
    state = saved.state_dict()
    state["experts._extra_state"] = state["linear._extra_state"]
    torch.save(state, path)
    model = CASES["delayed"].used(seed=1)
    before = held_by(model)
    with pytest.raises(ValueError, match="FP8 state of 'experts'"):
        compat.load_checkpoint(model, path)
    assert_same(held_by(model), before)


@pytest.mark.parametrize("form", older_forms.STATES)
def test_older_and_amd_states_load_and_train(form, path):
    written = older_forms.write_linear(path, form)
    case = Case(lambda: te("Linear", 32, 16, **BF16), "delayed", True)
    model = case.build(seed=0)
    report = compat.load_checkpoint(model, path)
    tensors = held_by(model)
    assert_same(tensors["amax_history_fwd"], written.history)
    assert_same(tensors["scale_fwd"], torch.tensor(448) / written.history.amax(0))
    assert int((tensors["weight"] != written.weight).sum()) == report.rounded.get("weight", 0)
    assert error(tensors["weight"], written.weight) < 1e-4
    x = torch.randn(ROWS, 32, device="cuda", dtype=torch.bfloat16).clamp(-1, 1)
    assert error(case.passes(model, x)[0], x @ written.weight.cuda().T) < 0.07


def test_a_model_with_adapters_or_converted_layers_round_trips(path):
    def model(seed):
        torch.manual_seed(seed)
        made = nn.Sequential(nn.Linear(32, 32, device="cuda", dtype=torch.bfloat16), Modules())
        compat.use_te(made)
        compat.apply_lora(made, "all-linear", r=16)
        made.width = 32
        return made

    case, saved = CASES["delayed"], model(0)
    case.seeded_passes(saved)
    compat.save_checkpoint(saved, path)
    expected = case.seeded_passes(saved)
    forget_other_models()
    compat.load_checkpoint(loaded := model(1), path)
    assert_same(case.seeded_passes(loaded), expected)


@pytest.mark.parametrize("name", QUANTIZED)
def test_dequantize_gives_what_te_does(name):
    for parameter in CASES[name].used(seed=0).parameters():
        assert compat.is_quantized(parameter) == (parameter.ndim > 1)
        values = compat.dequantize(parameter)
        assert (values.shape, values.dtype) == (parameter.shape, torch.bfloat16)
        assert not compat.is_quantized(values)
        assert compat.dequantize(parameter, dtype=torch.float32).dtype == torch.float32
        expected = torch.cat([*held_by(nn.ParameterList([parameter])).values()])
        assert_same(values.detach().cpu().flatten(), expected.flatten())


@pytest.mark.parametrize("recipe", ["current", "block", "rows"])
def test_dequantize_takes_a_tensor_with_only_its_columns(recipe, path):
    weight = Case(linear, recipe, True).used(seed=0).weight
    expected = weight.dequantize()
    weight.update_usage(rowwise_usage=False, columnwise_usage=True)
    assert error(compat.dequantize(weight), expected) <= (0.06 if recipe == "rows" else 0)
    if recipe != "current":  # of which older releases pickle no data at all
        torch.save({"weight": weight}, path)
        assert_same(read_as_held(path), {"weight": compat.dequantize(weight).cpu()})


@pytest.mark.parametrize("is_blackwell", [False, True], ids=["any scales", "powers of two"])
def test_published_block_scales_reach_te_only_where_its_gemm_reads_them(
    is_blackwell, path, monkeypatch
):
    if not is_blackwell and weights.needs_power_of_two_scales(torch.device("cuda")):
        pytest.skip("this GPU keeps only exponents")
    monkeypatch.setattr(weights, "needs_power_of_two_scales", lambda device: is_blackwell)
    qdata = (100 * torch.randn(256, 256)).clamp(-448, 448).to(torch.float8_e4m3fn)
    scales = torch.tensor([[3e-4, 7e-4], [11e-4, 13e-4]])
    torch.save({"weight": qdata, "weight_scale_inv": scales}, path)
    model = Case(lambda: linear(256, 256, bias=False), "block", True).build(seed=0)
    report = compat.load_checkpoint(model, path)
    mantissas = model.weight._rowwise_scale_inv[:2, :2].cpu().frexp().mantissa
    assert bool(mantissas.eq(0.5).all()) == is_blackwell
    assert ("powers of two" in report.converted.get("weight", "")) == is_blackwell
    expected = qdata.float() * scales.repeat_interleave(128, 0).repeat_interleave(128, 1)
    assert error(held_by(model)["weight"].float(), expected) < (0.04 if is_blackwell else 0.004)


@pytest.mark.parametrize("is_centered", [False, True])
@pytest.mark.parametrize("sizes", [("RMSNorm", 32), ("LayerNormLinear", 32, 32)], ids=str)
def test_gammas_of_the_other_convention_are_named(sizes, is_centered, path):
    compat.save_checkpoint(te(*sizes, zero_centered_gamma=is_centered, **BF16), path)
    with pytest.warns(UserWarning, match=f"saved with zero_centered_gamma={is_centered}"):
        compat.load_checkpoint(te(*sizes, zero_centered_gamma=not is_centered, **BF16), path)
