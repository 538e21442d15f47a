"""One matrix for each group, under everything that a stacked weight works under."""

import pytest
import torch
from torch import nn

import compat
from compat._selftest.cases.grouped_gemm import (
    UNEVEN,
    assert_sequence_conforms,
    random_gradient,
    reference,
)
from compat._selftest.suite import TOLERANCES, assert_close
from tests.grouped_gemm.conftest import careless_matmul, careless_wgrad

pytestmark = pytest.mark.filterwarnings("ignore:.*deterministic", "ignore::RuntimeWarning")


def test_parameters_stored_as_in_a_linear_layer_get_slices_of_one_wgrad(run):
    x, weight, offs, _ = run.operands(UNEVEN, transposed=True)
    parameters = [nn.Parameter(matrix.T) for matrix in run.sequence(weight)]
    parameters[3].requires_grad_(False)
    out = run(x, [parameter.T for parameter in parameters], offs)
    out.backward(random_gradient(out, offs))
    assert parameters.pop(3).grad is None
    assert len({parameter.grad.untyped_storage().data_ptr() for parameter in parameters}) == 1


def test_frozen_matrices_keep_no_activations(run):
    x, weight, offs, _ = run.operands(UNEVEN)
    matrices, saved = [matrix.detach() for matrix in run.sequence(weight)], []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        run(x, matrices, offs)
    addresses = [tensor.data_ptr() for tensor in saved if tensor.is_floating_point()]
    assert addresses == [matrix.data_ptr() for matrix in matrices]


def test_autocast(run):
    x, weight, offs, bias = run.operands(UNEVEN)
    matrices = [matrix.float() for matrix in run.sequence(weight)]
    with torch.autocast(run.device, run.dtype):
        out = run(x.float(), matrices, offs, bias.float())
    expected, grad = run(x, run.sequence(weight), offs, bias), torch.randn_like(out)
    assert out.dtype == run.dtype
    assert torch.equal(out, expected)
    (first,) = torch.autograd.grad(out, matrices[0], grad)
    assert_close(first, x[:13].double().T @ grad[:13].double(), TOLERANCES[run.dtype])


def test_second_derivatives(run):
    def penalty_grads(out, inputs):
        grads = torch.autograd.grad(out, inputs, out, create_graph=True)
        return torch.autograd.grad(grads, inputs, [torch.ones_like(g) / 64 for g in grads])

    x, weight, offs, _ = run.operands([13, 0, 20])
    matrices = run.sequence(weight)
    exact = [tensor.detach().double().requires_grad_() for tensor in (x, weight)]
    x_grad, weight_grad = penalty_grads(reference(*exact, offs), exact)
    actual = penalty_grads(run(x, matrices, offs), [x, *matrices])
    for ours, theirs in zip(actual, [x_grad, *weight_grad], strict=True):
        assert_close(ours, theirs, 3 * TOLERANCES[run.dtype])


@pytest.mark.parametrize("as_counts", [torch.clone, torch.Tensor.tolist])
def test_a_parameter_list_and_counts_compile_as_one_graph(run, as_counts):
    torch.compiler.reset()
    compiler = "inductor" if run.device == "cuda" else "aot_eager"
    backend = run.backend

    @torch.compile(fullgraph=True, dynamic=True, backend=compiler)
    def compiled(x, matrices, counts, bias):
        return compat.grouped_mm(x, matrices, counts=counts, bias=bias, backend=backend) * 1

    def multiply(x, matrices, offs, bias):
        return compiled(x, matrices, as_counts(offs.diff(prepend=offs.new_zeros(1))), bias)

    matrices = nn.ParameterList(run.sequence(run.operands(UNEVEN[:3], transposed=True)[1]))
    matrices[1].requires_grad_(False)
    for sizes, stance in (([13, 7, 200], "default"), ([3, 9, 70], "fail_on_recompile")):
        x, _, offs, bias = run.operands(sizes, unused=5)
        with torch.compiler.set_stance(stance):
            assert_sequence_conforms(multiply, x, matrices, offs, bias)


def test_the_operator_passes_torchs_checks():
    x, bias, *matrices = (
        torch.randn(shape, requires_grad=True) for shape in [(6, 4), (2, 8), (4, 8), (4, 8)]
    )
    arguments = (x, matrices, torch.tensor([2, 6]), bias, "auto")
    compat.grouped_mm(*arguments[:3])  # defines it
    results = torch.library.opcheck(torch.ops.compat.grouped_mm_list.default, arguments)
    assert set(results.values()) == {"SUCCESS"}


def test_a_backend_of_stacked_weights_is_passed_over_and_says_why():
    x, matrices = torch.ones(3, 4), [torch.ones(4, 2), torch.ones(4, 2)]
    with compat.register_backend("stacked", careless_matmul, careless_wgrad, prefer=True):
        assert compat.explain_grouped_mm(x, torch.stack(matrices), [1, 3]).backend == "stacked"
        assert compat.explain_grouped_mm(x, matrices, [1, 3]).backend == "torch"
        with pytest.raises(RuntimeError, match="stacked: it takes only a stacked weight"):
            compat.grouped_mm(x, matrices, [1, 3], backend="stacked")


@pytest.mark.gpu
def test_tes_quantized_matrices_are_pointed_to_quantize():
    if not compat.supports("fp8"):
        pytest.skip("needs TE's FP8")
    weight = compat.quantize(torch.randn(2, 128, 128, device="cuda").bfloat16(), "fp8")
    x = torch.ones(3, 128, device="cuda").bfloat16()
    with pytest.raises(TypeError, match=r"compat\.quantize"):
        compat.grouped_mm(x, weight.to_te(), counts=[1, 2])
