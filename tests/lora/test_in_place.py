"""Adding in place changes nothing that a caller can see."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import compat
from compat._backends.lora import one_node
from tests.lora.models import adapted, as_if_trained, lora_weights


@pytest.fixture(autouse=True, params=["one node", "two nodes"])
def nodes(request, monkeypatch):
    if request.param == "two nodes":
        monkeypatch.setattr(one_node, "_MAX_ELEMENTS", 0)


def small(active):
    layer = nn.Linear(3, 4, dtype=torch.float64)
    for name in ("default", "second"):
        compat.apply_lora(layer, "all-linear", r=2, name=name)
    compat.set_adapter(layer, active)
    return as_if_trained(layer)


@pytest.mark.parametrize("active", [["default"], ["default", "second"]])
def test_first_second_and_batched_derivatives(active):
    layer = small(active)
    names = [name for name, p in layer.named_parameters() if p.requires_grad]

    def function(x, *values):
        return torch.func.functional_call(layer, dict(zip(names, values, strict=True)), (x,))

    x = torch.randn(2, 2, 3, dtype=torch.float64, requires_grad=True)
    inputs = (x, *map(layer.get_parameter, names))
    assert gradcheck(function, inputs, check_batched_grad=True, check_forward_ad=True)
    assert gradgradcheck(function, inputs)
    assert forward_ad._current_level == -1


@pytest.mark.parametrize(
    "run",
    [
        lambda f, x: f(x).relu_(),
        lambda f, x: f(x.transpose(0, 1)),
        lambda f, x: f(x)[..., :32] + x,
        lambda f, x: f(x) + f(x),
        lambda f, x: checkpoint(f, x, use_reentrant=False),
    ],
)
def test_gradients_whatever_the_caller_does(run):
    layer, x = adapted()[0].up, torch.randn(3, 5, 32, requires_grad=True)
    a, b = lora_weights(layer)
    out = run(layer, x)
    expected = run(lambda x: F.linear(x, layer.weight + 2 * b @ a, layer.bias), x)
    grad = torch.randn_like(out)
    given, wanted = grad.clone(), torch.autograd.grad(expected, [x, a, b], grad)
    for _ in range(2):
        found = torch.autograd.grad(out, [x, a, b], grad, retain_graph=True)
        assert_close(found, wanted, atol=1e-4, rtol=1e-4)
    assert torch.equal(grad, given)


def test_a_base_that_trains_gets_its_gradients():
    layer, x = adapted()[0].up.requires_grad_(), torch.randn(3, 5, 32, requires_grad=True)
    (a, b), inputs = lora_weights(layer), [x, *layer.parameters()]
    outs = layer(x), F.linear(x, layer.weight + 2 * b @ a, layer.bias)
    grads = [torch.autograd.grad(out.square().mean(), inputs) for out in outs]
    assert_close(*grads)


def test_a_function_mode_s_base_gemm_has_its_own_gradient():
    class Doubling(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            is_base = function is F.linear and args[1] is layer.weight
            result = function(*args, **kwargs or {})
            return result * 2 if is_base else result

    layer, x = adapted()[0].up, torch.randn(5, 32, requires_grad=True)
    a, b = lora_weights(layer)
    with Doubling():
        layer(x).sum().backward()
    assert_close(x.grad, (2 * layer.weight + 2 * b @ a).sum(0).expand_as(x))


def test_an_output_that_a_subclass_keeps_is_left_alone():
    class Keeping(nn.Linear):
        def forward(self, x):
            self.kept = super().forward(x)
            return self.kept

    layer, x = Keeping(4, 4), torch.randn(2, 4)
    base = layer(x)
    compat.apply_lora(layer, "all-linear")
    assert not torch.equal(as_if_trained(layer)(x), base)
    assert torch.equal(layer.kept, base)


@pytest.mark.filterwarnings("ignore:.*(trace|jit)")
def test_a_traced_model_holds_only_torch_s_operators():
    traced = torch.jit._trace.trace(adapted(), torch.randn(2, 32))  # torch 2.16 has no public name
    assert "PythonOp" not in str(traced.inlined_graph)


def test_an_input_that_needs_no_gradient_gets_none_computed():
    layer = adapted()[0].up
    with torch.profiler.profile(record_shapes=True) as profiled:
        layer(torch.randn(5, 32)).sum().backward()
    shapes = [event.input_shapes for event in profiled.events() if event.name == "aten::mm"]
    assert shapes
    assert not any([64, 32] in operands for operands in shapes)
