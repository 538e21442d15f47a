"""The contract of `grouped_mm`, for every backend."""

from collections.abc import Callable

import torch
from torch import Tensor

from compat._backends.grouped_gemm.dispatch import choose
from compat._backends.problem import Problem
from compat._selftest.fixtures.grouped_gemm import (
    UNEVEN,
    Runner,
    assert_conforms,
    assert_graph_follows_new_offsets,
    obstacles_of,
    spread,
)
from compat._selftest.suite import Suite, assert_close, expect, skip_for, skip_if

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


@GEMMS.case(on_host=[False, True])
def int64_offsets(run: Runner, on_host: bool) -> None:
    x, weight, offs, bias = run.operands(UNEVEN, unused=4)
    assert_conforms(run, x, weight, offs.to("cpu" if on_host else x.device).long(), bias)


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
