import subprocess
import sys

import pytest
import torch

import compat
from compat._backends.grouped_gemm import groups

MATRIX = torch.ones(4, 8)
GOOD = {"x": torch.ones(6, 4), "weight": torch.ones(2, 4, 8), "offs": torch.tensor([2, 6])}


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": torch.ones(2, 3, 4)}, ValueError, r"x must have shape \[M, K\], not \[2, 3, 4\]"),
        ({"weight": torch.ones(4, 8)}, ValueError, r"weight must have shape \[E, K, N\]"),
        ({"weight": torch.ones(2, 8, 4)}, ValueError, r"differ in K.*pass weight\.mT"),
        ({"offs": torch.tensor([0, 2, 6])}, ValueError, "3 entries.*no leading zero"),
        ({"offs": 6}, TypeError, "offs must be a tensor or a list"),
        ({"offs": torch.tensor([2.0, 6.0])}, TypeError, "offs is torch.float32"),
        ({"offs": [2.0, 6.0]}, TypeError, "offs must hold ints, not float"),
        ({"offs": None}, TypeError, "exactly one of.*neither"),
        ({"counts": [2, 4]}, TypeError, "exactly one of.*both"),
        ({"offs": None, "counts": [6]}, ValueError, "1 entries.*2 groups"),
        ({"offs": None, "counts": torch.ones(2)}, TypeError, "counts is torch.float32"),
        ({"offs": None, "counts": torch.ones(1, 2).int()}, ValueError, r"counts must have shape"),
        ({"weight": None}, TypeError, r"or a list of \[K, N\] matrices, not NoneType"),
        ({"weight": []}, ValueError, "weight is empty"),
        ({"weight": [MATRIX, None]}, TypeError, r"weight\[1\] must be a tensor"),
        ({"weight": [MATRIX[None]] * 2}, ValueError, r"weight\[0\] must have shape \[K, N\]"),
        ({"weight": [MATRIX, MATRIX.T]}, ValueError, r"weight\[1\] is \[8, 4\].*one shape"),
        ({"weight": [MATRIX, MATRIX.to("meta")]}, ValueError, "one device"),
        ({"weight": [MATRIX, MATRIX.half()]}, TypeError, "one dtype"),
        ({"weight": [MATRIX.half()] * 2}, TypeError, "torch.autocast"),
        ({"weight": [MATRIX.T] * 2}, ValueError, r"each matrix's \.mT"),
        ({"bias": torch.ones(8)}, ValueError, r"bias must have shape \[E, N\]"),
        ({"bias": torch.ones(2, 4)}, ValueError, r"\[2, 8\], not \[2, 4\]"),
        ({"bias": torch.ones(2, 8).half()}, TypeError, "bias is torch.float16 and x is"),
        ({"weight": torch.ones(2, 4, 8).half()}, TypeError, "torch.autocast"),
        ({"x": torch.ones(6, 4).long()}, TypeError, "x is torch.int64"),
        ({"weight": torch.ones(2, 4, 8, device="meta")}, ValueError, "weight is on meta"),
        ({"offs": torch.tensor([2, 6], device="meta")}, ValueError, "offs is on meta"),
        ({"backend": "cutlass"}, ValueError, "names no backend. Use auto, triton"),
    ],
)
@pytest.mark.parametrize("function", ["grouped_mm", "explain_grouped_mm"])
def test_wrong_arguments_get_a_clear_error(function, change, error, message):
    with pytest.raises(error, match=message) as caught:
        getattr(compat, function)(**GOOD | change)
    assert isinstance(caught.value, compat.Error)


def test_meta_tensors_give_the_shape():
    assert compat.grouped_mm(*(tensor.to("meta") for tensor in GOOD.values())).shape == (6, 8)


def test_the_result_is_torchs_own():
    x, weight = torch.randn(40, 16).bfloat16(), torch.randn(3, 16, 8).bfloat16()
    offs = torch.tensor([8, 8, 40], dtype=torch.int32)
    if not hasattr(torch.nn.functional, "grouped_mm"):
        pytest.skip("needs torch.nn.functional.grouped_mm")
    theirs = torch.nn.functional.grouped_mm(x, weight, offs=offs)
    torch.testing.assert_close(compat.grouped_mm(x, weight, offs), theirs)


def test_gradients_against_finite_differences():
    def multiply(x, weight, bias):
        return compat.grouped_mm(x, weight, torch.tensor([2, 2, 5]), bias=bias)

    shapes = [(6, 3), (3, 3, 2), (3, 2)]
    operands = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    assert torch.autograd.gradcheck(multiply, operands)
    assert torch.autograd.gradgradcheck(multiply, operands)


def test_the_operators_pass_torchs_checks():
    compat.grouped_mm(**GOOD)  # defines them
    x, weight, bias = (torch.randn(s, requires_grad=True) for s in [(6, 4), (2, 4, 8), (2, 8)])
    for op, operands in [
        (torch.ops.compat.grouped_mm.default, (weight, GOOD["offs"], bias)),
        (torch.ops.compat.grouped_outer.default, (x, GOOD["offs"])),
    ]:
        assert set(torch.library.opcheck(op, (x, *operands, "auto")).values()) == {"SUCCESS"}


@pytest.mark.slow
def test_the_first_use_can_be_inside_a_compiled_function():
    code = """
import compat, torch
multiply = torch.compile(lambda *a: compat.grouped_mm(*a), fullgraph=True, backend="aot_eager")
print(multiply(torch.ones(2, 3), torch.ones(1, 3, 4), torch.tensor([2])).sum().item())
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "24.0"


def test_counts_on_the_gpu_warn_and_only_a_shapes_first_call_reads_them(monkeypatch, recwarn):
    class OnGpu(torch.Tensor):
        is_cuda, reads = True, 0

        def tolist(self):
            OnGpu.reads += 1
            return super().tolist()

    monkeypatch.setattr(groups, "_checked_shapes", set())
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    x, counts = torch.ones(8, 4), torch.tensor([5, 3]).as_subclass(OnGpu)
    for _ in range(3):
        groups.check_first_call(x, torch.ones(2, 4, 4), counts.cumsum(0))
    assert (OnGpu.reads, len(recwarn)) == (1, 0)
    with pytest.warns(UserWarning, match=r"offs\[1\] is 3, below 5.*result is wrong"):
        groups.check_first_call(x, torch.ones(2, 4, 8), counts)
