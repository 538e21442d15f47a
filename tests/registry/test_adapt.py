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


@pytest.fixture
def operands():
    torch.manual_seed(0)
    return torch.randn(3, 64, 64, device="cuda", dtype=torch.bfloat16)


def assert_near(got, expected):
    assert (got.float() - expected).norm() <= 0.005 * expected.norm()


@pytest.mark.gpu
@pytest.mark.parametrize("layout", ["TN", "NN", "NT"])
def test_general_gemm_needs_no_workspace(operands, layout):
    a, b, _ = operands
    out, *_ = compat.adapt("general_gemm")(a, b, torch.bfloat16, layout=layout)
    left, right = (
        matrix.T if flag == "T" else matrix for matrix, flag in zip((a, b), layout, strict=True)
    )
    assert_near(out, right.float() @ left.float())


@pytest.mark.gpu
def test_general_gemm_adds_a_bias_and_accumulates(operands):
    weight, x, out = operands
    gemm, product = compat.adapt("general_gemm"), x.float() @ weight.float().T
    bias = out[0].clone()
    assert_near(gemm(weight, x, torch.bfloat16, bias=bias)[0], product + bias)
    expected = product + out
    gemm(weight, x, torch.bfloat16, accumulate=True, out=out)
    assert_near(out, expected)
    if since(7):
        assert_near(gemm(weight, x, torch.bfloat16, alpha=0.5)[0], product / 2)


@pytest.mark.gpu
def test_general_grouped_gemm_needs_no_workspaces(operands):
    first, second, x = operands
    out, biases = torch.empty_like(x), [x[0].clone(), x[1].clone()]
    compat.adapt("general_grouped_gemm")(
        *([first, second], list(x.split([16, 48])), [out], [None, None], torch.bfloat16),
        m_splits=[16, 48],
        bias=biases,
        use_bias=True,
        single_output=True,
    )
    parts = zip(x.float().split([16, 48]), (first, second), biases, strict=True)
    assert_near(out, torch.cat([rows @ weight.float().T + bias for rows, weight, bias in parts]))


@pytest.mark.gpu
def test_autocast_and_quantized_model_init_do_what_tes_own_do(operands):
    def run(init, autocast, keyword):
        torch.manual_seed(0)
        recipe = compat.resolve("Float8CurrentScaling")()
        with init(recipe=recipe):
            layer = compat.resolve("Linear")(64, 64, params_dtype=torch.bfloat16)
        with autocast(enabled=True, **{keyword: recipe}):
            return type(layer.weight), layer(operands[0]).tolist()

    ours = run(compat.adapt("quantized_model_init"), compat.adapt("autocast"), "recipe")
    theirs = run(compat.resolve("fp8_model_init"), compat.resolve("fp8_autocast"), "fp8_recipe")
    assert ours == theirs
    assert ours[0] is compat.resolve("Float8Tensor")
