"""The contract of `grouped_mm` on every backend, against float64."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import compress, pairwise
from typing import Any

import torch
from torch import Tensor

import compat
from compat._backends.grouped_gemm.dispatch import choose
from compat._backends.problem import Problem
from compat._selftest.suite import Suite, assert_close, expect, skip_for, skip_if

Operands = tuple[Tensor, Tensor, Tensor, Any]  # x, weight, offs, and a bias or None
UNEVEN = [13, 0, 200, 1, 51]
GRADIENTS = ("x's gradient", "the weight's gradient", "the bias's gradient")
PLACEMENTS = ("apart", "reversed")


@dataclass(frozen=True)
class Runner:
    backend: str
    device: str
    dtype: torch.dtype  # the 16-bit type to use where the case is not about dtypes

    def __call__(self, x: Tensor, weight: Any, offs: Tensor, bias: Tensor | None = None) -> Tensor:
        return compat.grouped_mm(x, weight, offs, bias=bias, backend=self.backend)

    def operands(
        self,
        sizes: Sequence[int],
        k: int = 64,
        n: int = 48,
        *,
        unused: int = 0,
        dtype: torch.dtype | None = None,
        transposed: bool = False,
        bias: bool = True,
    ) -> Operands:
        """Rows in no group are NaN, which must spread nowhere."""

        def random(*shape: int) -> Tensor:
            return torch.randn(shape, device=self.device).to(dtype or self.dtype)

        torch.manual_seed(0)
        x = random(sum(sizes) + unused, k)
        x[sum(sizes) :] = torch.nan
        weight = random(len(sizes), n, k).mT if transposed else random(len(sizes), k, n)
        biases = random(len(sizes), n).requires_grad_() if bias else None
        return x.requires_grad_(), weight.requires_grad_(), ends_of(sizes, self.device), biases

    def sequence(self, weight: Tensor, placement: str = "apart") -> list[Tensor]:
        """The weight as one matrix for each group. Skips the case if the backend takes none."""
        matrices = [matrix.requires_grad_() for matrix in placed(weight, placement)]
        x, counts = weight.new_empty(1, weight.shape[1]), [0] * len(weight)
        explanation = compat.explain_grouped_mm(x, matrices, counts=counts, backend=self.backend)
        skip_for(explanation.obstacles.get(self.backend, ()))
        return matrices


def ends_of(sizes: Sequence[int], device: str) -> Tensor:
    return torch.tensor(sizes, device=device, dtype=torch.int32).cumsum(0).int()


def obstacles_of(backend: str, operands: Operands, recipe: object = None) -> list[str]:
    explanation = compat.explain_grouped_mm(*operands[:3], backend=backend, recipe=recipe)
    return [] if explanation.backend else [*explanation.obstacles.get(backend, [str(explanation)])]


def spread(tensor: Tensor, dim: int, step: int = 1, margin: int = 0) -> Tensor:
    """The same values, as a view into a larger buffer of NaN."""
    shape = list(tensor.shape)
    shape[dim] = shape[dim] * step + 2 * margin
    window = [slice(None)] * tensor.ndim
    window[dim] = slice(margin, shape[dim] - margin, step)
    filler = torch.nan if tensor.is_floating_point() else -1
    view = tensor.new_full(shape, filler)[tuple(window)].copy_(tensor.detach())
    return view.requires_grad_(tensor.requires_grad)


def placed(stacked: Tensor, placement: str) -> list[Tensor]:
    """Copies of the matrices, with their strides, at addresses that no stacked tensor would give.

    They are allocated "apart" in a shuffled order, or are views of one buffer, "reversed" and with
    uneven gaps of NaN.
    """
    sources, size = stacked.detach().unbind(), stacked[0].numel()
    if placement == "apart":
        buffers = sorted((stacked.new_empty(size) for _ in sources), key=Tensor.data_ptr)
        buffers = buffers[1::2] + buffers[::2]
    else:
        starts = [index * (size + 64 * index) for index in reversed(range(len(sources)))]
        flat = stacked.new_full((starts[0] + size,), torch.nan)
        buffers = [flat[start : start + size] for start in starts]
    return [
        buffer.as_strided(source.shape, source.stride()).copy_(source).detach()
        for buffer, source in zip(buffers, sources, strict=True)
    ]


def reference(x: Tensor, weight: Tensor, offs: Tensor, bias: Tensor | None = None) -> Tensor:
    ends = offs.tolist()
    pieces = [
        x[start:end] @ weight[group] + (0 if bias is None else bias[group])
        for group, (start, end) in enumerate(pairwise([0, *ends]))
    ]
    return torch.cat([*pieces, x.new_zeros(len(x) - max(ends, default=0), weight.shape[2])])


def random_gradient(out: Tensor, offs: Tensor) -> Tensor:
    grad = torch.randn_like(out)
    grad[max(offs.tolist(), default=0) :] = torch.nan
    return grad


def assert_conforms(
    function: Callable[..., Tensor],
    x: Tensor,
    weight: Tensor,
    offs: Tensor,
    bias: Any,
    tolerance: float | None = None,
) -> tuple[Tensor, ...]:
    """Check the result and each operand's gradient, and return the gradients."""
    out = function(x, weight, offs, bias)
    grad, operands = random_gradient(out, offs), [x, weight, bias]
    exact: list[Any] = [o if o is None else o.detach().double().requires_grad_() for o in operands]
    expected = reference(exact[0], exact[1], offs, exact[2])
    expect(out.is_contiguous(), "the result is not contiguous")
    assert_close(out, expected, tolerance)

    wanted = [
        at for at, tensor in enumerate(operands) if tensor is not None and tensor.requires_grad
    ]
    grads = torch.autograd.grad(out, [operands[at] for at in wanted], grad)
    exact_grads = torch.autograd.grad(expected, [exact[at] for at in wanted], grad.double())
    for at, actual, exact_grad in zip(wanted, grads, exact_grads, strict=True):
        assert_close(actual, exact_grad, tolerance, GRADIENTS[at])
    return grads


def assert_sequence_conforms(
    function: Callable[..., Tensor], x: Tensor, matrices: Sequence[Tensor], offs: Tensor, bias: Any
) -> tuple[Tensor, ...]:
    """As `assert_conforms`, and return the gradients of the matrices that train."""
    out = function(x, matrices, offs, bias)
    grad, trained = random_gradient(out, offs), [matrix.requires_grad for matrix in matrices]
    stacked = torch.stack(list(matrices))
    exact = [tensor.detach().double().requires_grad_() for tensor in (x, stacked, bias)]
    expected = reference(exact[0], exact[1], offs, exact[2])
    assert_close(out, expected)

    grads = torch.autograd.grad(out, [x, bias, *compress(matrices, trained)], grad)
    x_grad, weight_grad, bias_grad = torch.autograd.grad(expected, exact, grad.double())
    assert_close(grads[0], x_grad, name=GRADIENTS[0])
    assert_close(grads[1], bias_grad, name=GRADIENTS[2])
    for actual, wanted in zip(grads[2:], compress(weight_grad, trained), strict=True):
        assert_close(actual, wanted, name=GRADIENTS[1])
    return grads[2:]


def step(function: Callable[..., Tensor], operands: Operands, grad: Tensor) -> list[Tensor]:
    x, weight, _, bias = operands
    out = function(*operands)
    return [out, *torch.autograd.grad(out, [x, weight, bias], grad)]


def assert_graph_follows_new_offsets(run: Runner, operands: Operands) -> None:
    x, weight, offs, bias = operands
    grad, graph = torch.randn(len(x), weight.shape[2]).to(x), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = step(run, operands, grad)
    x, weight, bias = (tensor.detach().double().requires_grad_() for tensor in (x, weight, bias))
    for _ in range(2):
        offs.copy_(torch.randint(len(x), offs.shape).sort().values)
        graph.replay()
        expected = step(reference, (x, weight, offs, bias), grad.double())
        for name, actual, wanted in zip(("the result", *GRADIENTS), results, expected, strict=True):
            assert_close(actual, wanted, name=name)


GEMMS = Suite()
_STORED = {"[E,K,N]": False, "[E,N,K]": True}


@GEMMS.case(
    dtype=[torch.bfloat16, torch.float16, torch.float32], transposed=_STORED, bias=[False, True]
)
def values_and_gradients(run: Runner, dtype: torch.dtype, transposed: bool, bias: bool) -> None:
    is_interpreted = (run.device, run.backend) == ("cpu", "triton")
    skip_if(is_interpreted and dtype == torch.bfloat16, "Triton's interpreter has no BF16")
    operands = run.operands(UNEVEN, 272, 304, dtype=dtype, transposed=transposed, bias=bias)
    skip_for(obstacles_of(run.backend, operands))
    _, weight_grad, *_ = assert_conforms(run, *operands)
    expect(weight_grad.stride() == operands[1].stride(), "the weight's gradient has other strides")


@GEMMS.case()
def float32_where_tf32_is_allowed(run: Runner) -> None:
    operands = run.operands(UNEVEN, dtype=torch.float32)
    torch.set_float32_matmul_precision("high")
    try:
        skip_for(obstacles_of(run.backend, operands))
        assert_conforms(run, *operands, tolerance=2e-3)
    finally:
        torch.set_float32_matmul_precision("highest")


@GEMMS.case(
    rows={
        "empty first and last groups": ([0, 0, 70, 0], 0),
        "no rows": ([0, 0, 0], 0),
        "no rows in any group": ([0, 0, 0], 9),
        "rows past the last offset": ([5, 130], 300),
        "one row": ([1], 0),
        "whole tiles": ([128, 64, 256], 0),
        "many groups": ([2, 0, 1] * 43, 1),
        "more than one band": ([2100, 3], 0),
    }
)
def group_sizes(run: Runner, rows: tuple[list[int], int]) -> None:
    sizes, unused = rows
    assert_conforms(run, *run.operands(sizes, unused=unused))


@GEMMS.case(
    size=[(1, 1), (7, 3), (8, 24), (65, 130), (160, 416), (0, 8), (8, 0)], transposed=_STORED
)
def any_size(run: Runner, size: tuple[int, int], transposed: bool) -> None:
    assert_conforms(run, *run.operands(UNEVEN, *size, unused=2, transposed=transposed))


@GEMMS.case(size={"gpt-oss": (2880, 5760), "DeepSeek-V3": (7168, 4096)})
def real_sizes(run: Runner, size: tuple[int, int]) -> None:
    skip_if(run.device == "cpu", "it takes minutes on a CPU")
    operands = run.operands([1024, 0, 307], *size, transposed=True)
    skip_for(obstacles_of(run.backend, operands))
    assert_conforms(run, *operands)


@GEMMS.case(
    layout={
        "aligned window": lambda t: spread(t, -1, margin=16),
        "unaligned window": lambda t: spread(t, -1, margin=1),
        "every other column": lambda t: spread(t, -1, step=2),
        "every other row": lambda t: spread(t, 0, step=2),
        "unaligned start": lambda t: spread(t.flatten(), 0, margin=1).view(t.shape),
        "reversed axes": lambda t: t.transpose(0, -1).contiguous().transpose(0, -1),
    }
)
def any_strides(run: Runner, layout: Callable[[Tensor], Tensor]) -> None:
    x, weight, offs, bias = map(layout, run.operands(UNEVEN))
    assert_conforms(run, x, weight, offs, bias)


@GEMMS.case()
def strides_of_zero(run: Runner) -> None:
    x, weight, offs, _ = run.operands(UNEVEN)
    shared = weight[:1].expand_as(weight)
    assert_conforms(run, x, shared, offs, None)
    (x_grad,) = torch.autograd.grad(run(x, shared, offs).sum(), x)
    assert_close(x_grad, weight[0].double().sum(1).expand_as(x))


@GEMMS.case(k=[64, 7], transposed=_STORED)
def a_second_call_of_one_layout_uses_its_own_operands(
    run: Runner, k: int, transposed: bool
) -> None:
    assert_conforms(run, *run.operands(UNEVEN, k, transposed=transposed))
    x, weight, offs, bias = run.operands(UNEVEN[::-1], k, transposed=transposed)
    assert_conforms(run, 2 * x, -weight, offs, 3 * bias)
    for factor in (3, 4):  # without a bias, the second call skips its checks
        assert_conforms(run, factor * x, weight / factor, offs, None)


@GEMMS.case(on_host=[False, True])
def int64_offsets(run: Runner, on_host: bool) -> None:
    x, weight, offs, bias = run.operands(UNEVEN, unused=4)
    assert_conforms(run, x, weight, offs.to("cpu" if on_host else x.device).long(), bias)


@GEMMS.case(
    groups={
        "counts": lambda counts: {"counts": counts},
        "counts on the host": lambda counts: {"counts": counts.cpu().long()},
        "a list of counts": lambda counts: {"counts": counts.tolist()},
        "a list of offs": lambda counts: {"offs": counts.cumsum(0).tolist()},
    }
)
def groups_given_as(run: Runner, groups: Callable[[Tensor], dict[str, Any]]) -> None:
    keywords = groups(torch.tensor(UNEVEN, device=run.device, dtype=torch.int32))

    def multiply(x: Tensor, weight: Tensor, _: Tensor, bias: Tensor) -> Tensor:
        return compat.grouped_mm(x, weight, bias=bias, backend=run.backend, **keywords)

    assert_conforms(multiply, *run.operands(UNEVEN, unused=4))


@GEMMS.case(placement=PLACEMENTS, transposed=_STORED)
def a_sequence_of_matrices(run: Runner, placement: str, transposed: bool) -> None:
    x, weight, offs, bias = run.operands(UNEVEN, 272, 304, unused=3, transposed=transposed)
    matrices = run.sequence(weight, placement)
    for grad in assert_sequence_conforms(run, x, matrices, offs, bias):
        expect(grad.stride() == matrices[0].stride(), "a matrix's gradient has other strides")


@GEMMS.case(
    sizes={
        "unaligned": (UNEVEN, 7, 3),
        "one group": ([9], 64, 48),
        "no rows": ([0, 0], 64, 48),
        "no columns": (UNEVEN, 8, 0),
    }
)
def a_sequence_of_any_size(run: Runner, sizes: tuple[list[int], int, int]) -> None:
    x, weight, offs, bias = run.operands(*sizes)
    assert_sequence_conforms(run, x, run.sequence(weight), offs, bias)


@GEMMS.case()
def a_sequence_with_frozen_matrices(run: Runner) -> None:
    x, weight, offs, bias = run.operands(UNEVEN)
    matrices = run.sequence(weight)
    for frozen in ((0, 3), range(len(matrices))):
        for group in frozen:
            matrices[group].requires_grad_(False)
        assert_sequence_conforms(run, x, matrices, offs, bias)


@GEMMS.case()
def a_sequence_of_mixed_strides(run: Runner) -> None:
    x, weight, offs, bias = run.operands(UNEVEN)
    matrices = run.sequence(weight)
    matrices[2], matrices[4] = matrices[2].T.contiguous().T, spread(matrices[4], -1, margin=1)
    assert_sequence_conforms(run, x, matrices, offs, bias)


@GEMMS.case()
def a_second_sequence_of_one_layout_uses_its_own_matrices(run: Runner) -> None:
    x, weight, offs, bias = run.operands(UNEVEN)
    matrices = run.sequence(weight)
    assert_sequence_conforms(run, x, matrices, offs, bias)
    matrices[2], matrices[4] = matrices[4], -matrices[2]
    assert_sequence_conforms(run, x, matrices, offs, bias)


@GEMMS.case()
def a_nan_stays_in_its_group(run: Runner) -> None:
    x, weight, offs, bias = run.operands([13, 51, 20])
    with torch.no_grad():
        x[13:64] = weight[1] = torch.nan
    out = run(x, weight, offs, bias)
    x_grad, *per_group = torch.autograd.grad(out, [x, weight, bias], out)
    for clean in (out[:13], out[64:], x_grad[:13], x_grad[64:], *(g[[0, 2]] for g in per_group)):
        expect(clean.isfinite().all(), "it reached another group")


@GEMMS.case()
def on_a_side_stream(run: Runner) -> None:
    skip_if(run.device == "cpu", "it needs a GPU")
    with torch.cuda.stream(torch.cuda.Stream()):
        assert_conforms(run, *run.operands([700, 900], 512, 512))


@GEMMS.case()
def in_a_cuda_graph(run: Runner) -> None:
    skip_if(run.device == "cpu", "it needs a GPU")
    operands = run.operands(UNEVEN)
    problem = Problem.of_call(*operands[:2])
    skip_if(choose(problem, run.backend).syncs(problem), "it reads the offsets on the host")
    assert_conforms(run, *operands)
    assert_graph_follows_new_offsets(run, operands)
