"""The kernels for every GPU, dtype, size and stride: masked loads, 64-bit addresses."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from compat._backends.kernels.configs import Tiles
from compat._backends.kernels.launch import Repeat, launch
from compat._backends.kernels.scheduler import (
    add_bias,
    count_tiles,
    find_group,
    group_rows,
    slots,
    span,
    tile_corner,
    zero_unused_rows,
)
from compat._registry.kernel_support import tf32_is_allowed


@triton.jit(do_not_specialize=["rows", "groups"])
def _matmul(
    x: tl.tensor,
    weight: tl.tensor,
    offs: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    rows: tl.int32,
    groups: tl.int32,
    k: tl.tensor,
    n: tl.tensor,
    x_stride: tl.tensor,
    group_stride: tl.tensor,
    k_stride: tl.tensor,
    n_stride: tl.tensor,
    PRECISION: tl.constexpr,
    SLOTS: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    counts, totals = count_tiles(offs, groups, rows, n, SLOTS, HEIGHT, WIDTH)
    for tile in range(tl.program_id(0), tl.sum(counts, 0), tl.num_programs(0)):
        group, within = find_group(tile, counts, totals)
        start, size = group_rows(offs, group, groups, rows)
        row, column = tile_corner(within, size, n, HEIGHT, WIDTH)
        down, across = span(start + row, HEIGHT)[:, None], span(column, WIDTH)[None, :]
        in_group, in_width = down < start + size, across < n
        terms = tl.arange(0, DEPTH)
        a = x + down * x_stride + terms[None, :]
        b = weight + group.to(tl.int64) * group_stride + across * n_stride
        b += terms[:, None].to(tl.int64) * k_stride
        total = tl.zeros((HEIGHT, WIDTH), tl.float32)
        for term in range(0, k, DEPTH):
            a_block = tl.load(a, in_group & (terms[None, :] < k - term), 0)
            b_block = tl.load(b, in_width & (terms[:, None] < k - term), 0)
            total = tl.dot(a_block, b_block, total, input_precision=PRECISION)
            a += DEPTH
            b += DEPTH * tl.cast(k_stride, tl.int64)
        total = add_bias(total, bias, group, column, n)
        tl.store(out + down * n + across, total, in_group & in_width)
    zero_unused_rows(out, offs, groups, rows, n)


@triton.jit(do_not_specialize=["rows", "groups"])
def _outer(
    left: tl.tensor,
    right: tl.tensor,
    offs: tl.tensor,
    out: tl.tensor,
    rows: tl.int32,
    groups: tl.int32,
    k: tl.tensor,
    n: tl.tensor,
    left_stride: tl.tensor,
    right_stride: tl.tensor,
    PRECISION: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    per_group = tl.cdiv(k, HEIGHT) * tl.cdiv(n, WIDTH)
    for tile in range(tl.program_id(0), groups * per_group, tl.num_programs(0)):
        group = tl.cast(tile // per_group, tl.int64)
        start, size = group_rows(offs, group, groups, rows)
        row, column = tile_corner(tile % per_group, k, n, HEIGHT, WIDTH)
        down, across = span(row, HEIGHT)[:, None], span(column, WIDTH)[None, :]
        in_height, in_width = down < k, across < n
        terms = tl.arange(0, DEPTH)
        a = left + span(start, DEPTH)[None, :] * left_stride + down
        b = right + span(start, DEPTH)[:, None] * right_stride + across
        total = tl.zeros((HEIGHT, WIDTH), tl.float32)
        for term in range(0, size, DEPTH):
            a_block = tl.load(a, in_height & (terms[None, :] < size - term), 0)
            b_block = tl.load(b, in_width & (terms[:, None] < size - term), 0)
            total = tl.dot(a_block, b_block, total, input_precision=PRECISION)
            a += DEPTH * tl.cast(left_stride, tl.int64)
            b += DEPTH * tl.cast(right_stride, tl.int64)
        tl.store(out + (group * k + down) * n + across, total, in_height & in_width)


def matmul(
    x: Tensor, weight: Tensor, offs: Tensor, bias: Tensor | None, out: Tensor, tiles: Tiles
) -> Repeat:
    operands = (x, weight, offs, bias, out)
    numbers = (x.shape[0], *weight.shape, x.stride(0), *weight.stride())
    return launch(_matmul, tiles, x.device, operands, *numbers, _precision(x), slots(len(weight)))


def outer(left: Tensor, right: Tensor, offs: Tensor, out: Tensor, tiles: Tiles) -> Repeat:
    numbers = (left.shape[0], *out.shape, left.stride(0), right.stride(0))
    return launch(_outer, tiles, left.device, (left, right, offs, out), *numbers, _precision(left))


def _precision(operand: Tensor) -> str:
    return "tf32" if operand.dtype == torch.float32 and tf32_is_allowed() else "ieee"
