"""Each answer of `supports`, against trying the feature on the real TE and GPU."""

import subprocess
import sys

import pytest

import compat
from compat._registry.capability_table import CAPABILITIES
from compat._registry.precision import SIZE_RULES

torch = pytest.importorskip("torch")
pytestmark = [pytest.mark.te, pytest.mark.gpu]
BF16 = {"dtype": torch.bfloat16, "device": "cuda"}


@pytest.fixture(autouse=True)
def fresh_state():
    torch.manual_seed(0)
    yield
    compat.resolve("FP8GlobalStateManager.reset")()


def linear(inputs=256, outputs=256, **options):
    return compat.resolve("Linear")(
        inputs, outputs, bias=False, params_dtype=torch.bfloat16, **options
    )


def assert_near(got, expected, share=0.02):
    assert (got.float() - expected.float()).norm() <= share * expected.float().norm()


def train_in(recipe_name, rows=256, inputs=256, outputs=256):
    layer, recipe = linear(inputs, outputs), compat.resolve(SIZE_RULES[recipe_name].recipe_class)()
    x, grad = (
        torch.randn(rows, inputs, **BF16, requires_grad=True),
        torch.randn(rows, outputs, **BF16),
    )
    with compat.adapt("autocast")(recipe=recipe):
        y = layer(x)
    y.backward(grad)
    assert not torch.equal(y, x @ layer.weight.T), "it ran in BF16"
    assert_near(y, x @ layer.weight.T, 0.3)
    assert_near(x.grad, grad @ layer.weight, 0.3)
    assert_near(layer.weight.grad, grad.T @ x, 0.3)


def quantized_weights():
    recipe = compat.resolve("DelayedScaling")()
    with compat.adapt("quantized_model_init")(recipe=recipe):
        layer = linear()
    assert isinstance(layer.weight, compat.resolve("QuantizedTensor"))
    x = torch.randn(64, 256, **BF16)
    with compat.adapt("autocast")(recipe=recipe):
        assert_near(layer(x), x @ layer.weight.dequantize().T, 0.1)


def grouped_linear():
    layer = compat.resolve("GroupedLinear")(2, 64, 32, bias=False, params_dtype=torch.bfloat16)
    x = torch.randn(48, 64, **BF16)
    expected = torch.cat([x[:16] @ layer.weight0.T, x[16:] @ layer.weight1.T])
    assert_near(layer(x, [16, 32]), expected)


def grouped_gemm(backend):
    from compat._backends.grouped_gemm.dispatch import BACKENDS

    x, weight = torch.randn(48, 64, **BF16), torch.randn(2, 64, 32, **BF16)
    offs = torch.tensor([16, 48], device="cuda", dtype=torch.int32)
    expected = torch.cat([x[:16] @ weight[0], x[16:] @ weight[1]])
    assert_near(BACKENDS[backend].matmul(x, weight, offs, None), expected)


def delayed(layer=None):
    layer = layer or linear(delay_wgrad_compute=True)
    x, grad = torch.randn(64, 256, **BF16, requires_grad=True), torch.randn(64, 256, **BF16)
    layer(x).backward(grad)
    assert layer.weight.grad is None or not layer.weight.grad.any()
    layer.backward_dw()
    assert_near(layer.weight.grad, grad.T @ x)


def delay_wgrad_hooks():
    layer, seen = linear(delay_wgrad_compute=True), []
    layer.register_wgrad_accumulation_and_reduce_hooks(lambda: seen.append(layer.weight.grad))
    delayed(layer)
    assert [grad is layer.weight.grad for grad in seen] == [True]


def delay_wgrad_cuda_graphs():
    """As Megatron does it: a schedule whose halves stand for the weight gradients."""
    layer = linear(delay_wgrad_compute=True, fuse_wgrad_accumulation=True)
    layer.weight.main_grad = torch.zeros(256, 256, device="cuda")
    x, grad = torch.randn(64, 256, **BF16, requires_grad=True), torch.randn(64, 256, **BF16)
    sample = (torch.randn(64, 256, **BF16, requires_grad=True),)
    (graphed,) = compat.resolve("make_graphed_callables")(
        (layer,),
        (sample,),
        allow_unused_input=True,
        _order=[1, -1, -1.5],
        _num_layers_per_chunk=[1],
    )
    layer.weight.main_grad.zero_()
    graphed(x).backward(grad)
    assert not layer.weight.main_grad.any()
    graphed.backward_dw()
    assert_near(layer.weight.main_grad, grad.T @ x)


def cuda_graphs():
    layer, x = linear(), torch.randn(64, 256, **BF16, requires_grad=True)
    sample = torch.randn(64, 256, **BF16, requires_grad=True)
    graphed, grad = compat.resolve("make_graphed_callables")(layer, (sample,)), torch.randn_like(x)
    y = graphed(x)
    y.backward(grad)
    assert_near(y, x @ layer.weight.T)
    assert_near(x.grad, grad @ layer.weight)


TRIALS = {
    **{name: lambda name=name: train_in(name) for name in SIZE_RULES},
    "quantized_weights": quantized_weights,
    "grouped_linear": grouped_linear,
    "grouped_gemm": lambda: grouped_gemm("cublaslt"),
    "native_grouped_gemm": lambda: grouped_gemm("cublaslt_grouped"),
    "delay_wgrad_compute": delayed,
    "delay_wgrad_hooks": delay_wgrad_hooks,
    "delay_wgrad_cuda_graphs": delay_wgrad_cuda_graphs,
    "cuda_graphs": cuda_graphs,
}


@pytest.mark.parametrize("capability", CAPABILITIES)
def test_the_answer_agrees_with_trying(capability):
    answer = compat.supports(capability)
    if answer:
        TRIALS[capability]()
        return
    # In a new process, since a refused feature may leave the GPU unusable.
    code = f"from {__name__} import TRIALS\nprint('trying', flush=True)\nTRIALS[{capability!r}]()"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    print(answer.reason, done.stderr[-300:], sep="\n")
    assert "trying" in done.stdout
    assert done.returncode != 0, f"it works, although {answer.reason}"


@pytest.mark.parametrize("recipe", SIZE_RULES)
def test_sizes_on_the_alignment_train(recipe):
    if not compat.supports(recipe):
        pytest.skip(compat.supports(recipe).reason)
    step = compat.alignment(compat.resolve(SIZE_RULES[recipe].recipe_class)())
    train_in(recipe, 3 * step, 5 * step, 7 * step)


def test_the_fp8_format_is_the_one_that_te_uses():
    recipe = compat.resolve("DelayedScaling")()
    for kind, is_forward in (("e4m3", True), ("e5m2", False)):
        dtype = compat.resolve("get_fp8_torch_dtype")(recipe, is_forward)
        largest = compat.resolve("get_fp8_max")(recipe, is_forward)
        assert compat.fp8_format(kind).max == largest
        assert compat.fp8_format(kind).dtype == dtype
