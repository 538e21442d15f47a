"""Rewrites a quantized weight into scratch memory, some experts at a time, ahead of its GEMM.

With large groups, decoding in the main loop would decode each weight once for every tile of rows.
"""

from collections.abc import Iterator

import torch
import triton
import triton.language as tl
from torch import Tensor

from compat._backends import problem
from compat._backends.kernels import configs
from compat._backends.kernels.decoders import decode, format_constants, load_scales, open_scales
from compat._backends.kernels.launch import Launch
from compat._backends.kernels.operands import Layout, Packing, Weight
from compat._backends.kernels.scheduler import group_rows


class Staging:
    """Decodes to `dtype`, or with `transposes` turns FP8 so that its dgrad sums along its lines.

    `layout` is that of the scratch memory, as the GEMM's weight. It holds `layout.groups` experts,
    which is none if one is too large.
    """

    def __init__(
        self, device: torch.device, weight: Layout, dtype: torch.dtype, transposes: bool
    ) -> None:
        assert weight.packing
        format, self._groups = weight.packing.format, weight.groups
        lines, line_bytes, *_ = sizes = weight.packed_sizes
        rows, length = lines, line_bytes * format.elements_per_byte
        if transposes:
            rows, length = length, lines + -lines % format.k_multiple
        self._dtype = None if transposes else dtype
        most = configs.MAX_STAGED_BYTES // (rows * length * (1 if transposes else dtype.itemsize))
        held = most and triton.cdiv(weight.groups, triton.cdiv(weight.groups, most))  # evened out
        self._shape, k_last = (held, rows, length), transposes or weight.k_last
        strides = (rows * length, 1, length) if k_last else (rows * length, length, 1)
        packing = Packing(format, length, 1) if transposes else None
        self.layout = Layout(held, weight.k, weight.n, strides, dtype, packing=packing)
        self._launch = Launch(
            _staging_kernel,
            configs.TRANSPOSE if transposes else configs.DECODE,
            device,
            E=weight.groups,
            packing=sizes,
            length=length,
            TRANSPOSES=transposes,
            **format_constants(format, problem.gpu_at(device)),
        )

    def __call__(self, weight: Weight, offs: Tensor, M: int) -> Iterator[tuple[Tensor, int, int]]:
        """The scratch memory and the range of experts in it, each time it has been filled."""
        qdata, _, scales, global_scale, _ = weight
        scratch, held = qdata.new_empty(self._shape, dtype=self._dtype), self._shape[0]
        source, out = qdata.view(torch.uint8), scratch if self._dtype else scratch.view(torch.uint8)
        for begin in range(0, self._groups, held):
            end = min(begin + held, self._groups)
            self._launch(source, scales, global_scale, out, offs, M, begin, end)
            yield scratch, begin, end


@triton.jit(
    do_not_specialize=["M", "group_begin", "group_end", "E"],
    do_not_specialize_on_alignment=["scales_ptr", "global_ptr", "offs_ptr"],
)
def _staging_kernel(
    qdata_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    global_ptr: tl.tensor,
    out_ptr: tl.tensor,
    offs_ptr: tl.tensor,
    M: tl.int32,
    group_begin: tl.int32,
    group_end: tl.int32,
    E: tl.int32,
    packing: tl.tuple,
    length: tl.int32,  # of a row of the result
    TRANSPOSES: tl.constexpr,
    ELEMENT: tl.constexpr,
    SCALE: tl.constexpr,
    PER_BYTE: tl.constexpr,
    SCALE_BLOCK: tl.constexpr,
    GLOBAL: tl.constexpr,
    HAS_FP8_CVT: tl.constexpr,
    HAS_BF16X2: tl.constexpr,
    BLOCK_M: tl.constexpr,  # lines
    BLOCK_N: tl.constexpr,  # elements of each
) -> None:
    BYTES: tl.constexpr = BLOCK_N // PER_BYTE
    lines, line_bytes, _, _ = packing
    chunks = tl.cdiv(line_bytes, BYTES)
    tiles = tl.cdiv(length if TRANSPOSES else lines, BLOCK_M) * chunks
    for tile in range(tl.program_id(0), (group_end - group_begin) * tiles, tl.num_programs(0)):
        slot, off_line, chunk = tile // tiles, tile % tiles // chunks * BLOCK_M, tile % chunks
        group = group_begin + slot
        if group_rows(offs_ptr, group, E, M)[1] > 0:  # else the GEMM never reads it
            offs_line = off_line + tl.arange(0, BLOCK_M)[:, None]
            offs_q = chunk * BYTES + tl.arange(0, BYTES)[None, :]
            mask_line, mask_q = offs_line < lines, offs_q < line_bytes
            matrix_ptr = qdata_ptr + group.to(tl.int64) * lines * line_bytes
            qdata = tl.load(matrix_ptr + (offs_line * line_bytes + offs_q), mask_line & mask_q, 0)
            if TRANSPOSES:
                ptrs = out_ptr + (slot * line_bytes + offs_q) * length + offs_line
                tl.store(ptrs, qdata, (offs_line < length) & mask_q)
            else:
                scales = open_scales(scales_ptr, global_ptr, group, packing, GLOBAL)
                stored = load_scales(scales, (offs_line, mask_line, chunk), BLOCK_N, SCALE_BLOCK)
                values = decode(
                    qdata, stored, scales, offs_line, out_ptr.dtype.element_ty,
                    (ELEMENT, SCALE, PER_BYTE, SCALE_BLOCK, GLOBAL, HAS_FP8_CVT, HAS_BF16X2),
                )  # fmt: skip
                offs_k = chunk * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
                ptrs = out_ptr + (slot * lines + offs_line) * length + offs_k
                tl.store(ptrs, values, mask_line & (offs_k < length))
