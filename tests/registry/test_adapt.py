import inspect

import pytest

import compat
from tests.registry.test_resolve_releases import since

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.te


@pytest.mark.parametrize(
    "name", ["autocast", "quantized_model_init", "general_gemm", "general_grouped_gemm"]
)
def test_the_frozen_signature_is_that_of_te_2_21(name):
    if compat.probe().te.version.release[:2] != (2, 21):
        pytest.skip("needs TE 2.21")

    def parameters(function):
        return [(p.name, p.default) for p in inspect.signature(function).parameters.values()]

    assert parameters(compat.adapt(name)) == parameters(compat.resolve(name))


def test_autocast_passes_the_recipe_on():
    recipe = compat.resolve("DelayedScaling")(margin=3)
    with compat.adapt("autocast")(enabled=False, calibrating=True, recipe=recipe):
        assert compat.resolve("FP8GlobalStateManager.get_fp8_recipe")() is recipe
        assert compat.resolve("FP8GlobalStateManager.FP8_CALIBRATION") is True
    assert compat.resolve("FP8GlobalStateManager.FP8_CALIBRATION") is False


def test_an_argument_that_the_release_lacks_is_refused_unless_it_is_the_default():
    init, recipe = compat.adapt("quantized_model_init"), compat.resolve("DelayedScaling")()
    with init(recipe=recipe, preserve_high_precision_init_val=False):
        assert compat.resolve("FP8GlobalStateManager.FP8_PARAMETERS") is True
    if since(2):
        with init(recipe=recipe, preserve_high_precision_init_val=True):
            assert compat.resolve("FP8GlobalStateManager.HIGH_PRECISION_INIT_VAL") is True
    else:
        with pytest.raises(NotImplementedError, match="no argument 'preserve_high_precision"):
            init(preserve_high_precision_init_val=True)


@pytest.mark.gpu
def test_general_gemm_needs_no_workspace():
    weight, x = torch.randn(2, 64, 32, device="cuda", dtype=torch.bfloat16)
    out, *_ = compat.adapt("general_gemm")(weight, x, torch.bfloat16)
    torch.testing.assert_close(out, x @ weight.T)
