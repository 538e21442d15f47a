"""Quantizes activations in one pass, each row as `reference.encode` would a matrix of its own."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from compat._backends.kernels.configs import for_quantize
from compat._backends.kernels.launch import Launch
from compat._backends.kernels.loaders import arange64
from compat._backends.kernels.operands import Packing
from compat._backends.kernels.scheduler import group_of_rows
from compat._quant import reference
from compat._quant.formats import ELEMENTS, WEIGHT_FORMATS

MAX_ROW_LENGTH = 2**15  # that one program can hold in its registers
_E4M3_MAX = tl.constexpr(ELEMENTS["e4m3"].max)
_E2M1_MAX = tl.constexpr(ELEMENTS["e2m1"].max)
_MAX_MULTIPLIER = tl.constexpr(reference.MAX_MULTIPLIER)
_INFINITY_BITS = tl.constexpr(0x7F800000)


class QuantizeRows:
    """Quantizes `[M,K]` for a GEMM with such a weight: as long as its lines, with zeros past K."""

    def __init__(self, device: torch.device, groups: int, k: int, packing: Packing) -> None:
        format, line_bytes, self._blocks, _ = packing
        length = line_bytes * format.elements_per_byte
        self._format = format = WEIGHT_FORMATS[format.x_format] if format.x_format else format
        self.row_bytes, config = length // format.elements_per_byte, for_quantize(length)
        sizes = {"E": groups, "K": k, "row_bytes": self.row_bytes, "blocks": self._blocks}
        scaling = {"SCALE": format.scale, "SCALED_MAX": format.scaled_max}
        self._launch = Launch(_quantize_rows_kernel, config, device, None, **sizes, **scaling)
        self._dtype = reference.FP8_DTYPES.get(format.element, torch.uint8)

    def __call__(
        self,
        x: Tensor,  # [M,K], or [T,K] with `token_ids`
        offs: Tensor,  # [E]
        token_ids: Tensor | None = None,  # [M]
        factors: Tensor | None = None,  # [E,K], by which each group's rows are multiplied first
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """The qdata, the blocks' scales (MXFP8 and NVFP4) and the rows' (FP8 and NVFP4)."""
        M, format = (x if token_ids is None else token_ids).shape[0], self._format
        qdata, block_scales = x.new_empty(M, self.row_bytes, dtype=self._dtype), None
        if not format.has_fnuz_variant:
            block_scales = x.new_empty(M, self._blocks, dtype=torch.uint8)
        row_scales = None if format.scale == "e8m0" else x.new_empty(M, dtype=torch.float32)
        self._launch(x, offs, token_ids, factors, qdata, block_scales, row_scales, M)
        return qdata, block_scales, row_scales


@triton.jit(do_not_specialize=["M", "E"], do_not_specialize_on_alignment=["offs_ptr"])
def _quantize_rows_kernel(
    x_ptr: tl.tensor,
    offs_ptr: tl.tensor,
    token_ids_ptr: tl.tensor,
    factors_ptr: tl.tensor,
    qdata_ptr: tl.tensor,
    block_scales_ptr: tl.tensor,
    row_scales_ptr: tl.tensor,
    M: tl.int32,
    E: tl.int32,
    K: tl.int32,
    row_bytes: tl.int32,
    blocks: tl.int32,
    SCALE: tl.constexpr,
    SCALED_MAX: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    used = tl.minimum(tl.maximum(tl.load(offs_ptr + E - 1), 0), M).to(tl.int32)
    for tile in range(tl.program_id(0), tl.cdiv(used, BLOCK_M), tl.num_programs(0)):
        offs_m, offs_k = arange64(tile * BLOCK_M, BLOCK_M)[:, None], tl.arange(0, BLOCK_N)[None, :]
        mask_m, offs_x = offs_m < used, offs_m
        if token_ids_ptr is not None:
            offs_x = tl.load(token_ids_ptr + offs_m, mask_m, 0).to(tl.int64)
        x = tl.load(x_ptr + offs_x * K + offs_k, mask_m & (offs_k < K), 0).to(tl.float32)
        if factors_ptr is not None:
            x *= tl.load(
                factors_ptr + group_of_rows(offs_ptr, offs_m, E) * K + offs_k, offs_k < K, 0
            )
        if row_scales_ptr is not None:
            amax, is_finite = _amax(x)
            row_multiplier = _multiplier(amax, SCALED_MAX)
            row_scale = tl.div_rn(1.0, row_multiplier)
            tl.store(row_scales_ptr + offs_m, tl.where(is_finite, row_scale, float("nan")), mask_m)
        if SCALE == "float32":
            scaled = x * row_multiplier
        elif SCALE == "e8m0":
            x = x.reshape(BLOCK_M, BLOCK_N // 32, 32)
            amax, is_finite = _amax(x)
            scales = ((amax * (1 / _E4M3_MAX)).to(tl.int32, bitcast=True) + 0x7FFFFF) >> 23
            multiplier = ((254 - scales) << 23).to(tl.float32, bitcast=True)
            scaled = (x * tl.where(is_finite, multiplier, float("nan"))).reshape(BLOCK_M, BLOCK_N)
            scales = tl.where(is_finite, scales, 0xFF).reshape(BLOCK_M, BLOCK_N // 32)
        else:
            x = x.reshape(BLOCK_M, BLOCK_N // 16, 16)
            scales = _amax(x)[0] * (row_multiplier * (1 / _E2M1_MAX))[:, :, None]
            scales = tl.minimum(scales, _E4M3_MAX).to(tl.float8e4nv)
            multiplier = tl.div_rn(1.0, scales.to(tl.float32) * row_scale[:, :, None])
            nibbles = _to_e2m1(x * tl.minimum(multiplier, 3.4028234663852886e38))
            low, high = tl.split(nibbles.reshape(BLOCK_M, BLOCK_N // 2, 2))
            scaled = low | (high << 4)
            scales = scales.to(tl.uint8, bitcast=True).reshape(BLOCK_M, BLOCK_N // 16)
        offs_q = tl.arange(0, scaled.shape[1])[None, :]
        qdata = scaled.to(qdata_ptr.dtype.element_ty)
        tl.store(qdata_ptr + offs_m * row_bytes + offs_q, qdata, mask_m & (offs_q < row_bytes))
        if block_scales_ptr is not None:
            offs_s = tl.arange(0, scales.shape[1])[None, :]
            scale_ptrs = block_scales_ptr + offs_m * blocks + offs_s
            tl.store(scale_ptrs, scales, mask_m & (offs_s < blocks))


@triton.jit
def _amax(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The amax of the last axis, and whether it is finite. As bits, a NaN is the largest of all."""
    bits = tl.max(x.to(tl.int32, bitcast=True) & 0x7FFFFFFF, -1, keep_dims=True)
    return bits.to(tl.float32, bitcast=True), bits < _INFINITY_BITS


@triton.jit
def _multiplier(amax: tl.tensor, SCALED_MAX: tl.constexpr) -> tl.tensor:
    return tl.where(amax > 0, tl.minimum(tl.div_rn(SCALED_MAX, amax), _MAX_MULTIPLIER), 1.0)


@triton.jit
def _to_e2m1(x: tl.tensor) -> tl.tensor:
    size = tl.abs(x)
    bits = (x < 0).to(tl.int32) << 3
    bits += (size > 0.25).to(tl.int32) + (size > 1.25) + (size > 2.5) + (size > 5.0)
    return bits + (size >= 0.75) + (size >= 1.75) + (size >= 3.5)
