"""Plans and launches the M-grouped GEMM, which does every fprop and dgrad."""

from collections.abc import Iterable
from typing import Any

import torch
import triton
from torch import Tensor

from compat._backends import problem
from compat._backends.activations import Activation
from compat._backends.kernels import configs
from compat._backends.kernels.activations import as_constants
from compat._backends.kernels.configs import Access, Kernel, TileConfig, Variant
from compat._backends.kernels.decoders import format_constants
from compat._backends.kernels.gemm_kernel import gemm_kernel
from compat._backends.kernels.launch import Launch
from compat._backends.kernels.operands import (
    Layout,
    Weight,
    access_for,
    rows_descriptor,
    weight_descriptor,
)
from compat._backends.kernels.quantize import MAX_ROW_LENGTH, QuantizeRows
from compat._backends.kernels.scheduler import block_e, tile_ranges
from compat._backends.kernels.staging import Staging
from compat._environment.report import Gpu
from compat._registry.kernel_support import triton_overwrites_running_operands


class Gemm:
    """`x @ weight + xa @ lora_b` by group, planned for these layouts and any number of rows.

    It ends in `epilogues.store_activation` if there is an activation, and else in `store_linear`.

    is_pair        gate and up are two weights of this layout. With an activation they stand side
                   by side along N, and without one, which is their dgrad, along K
    may_gather     it may set `gathers`, and then takes x with a row for each token
    zeroes_unused  rows past the last offset become zeros, instead of staying as they are
    many_rows      a quantized weight that would be decoded in the main loop is staged instead
    """

    def __init__(
        self,
        device: torch.device,
        x: Layout,
        weight: Layout,
        lora_b: Layout | None = None,
        activation: Activation | None = None,
        *,
        is_pair: bool = False,
        may_gather: bool = False,
        zeroes_unused: bool = False,
        few_rows: bool = False,
        many_rows: bool = False,
    ) -> None:
        gpu, groups = problem.gpu_at(device), weight.groups
        self._staging = _staging_for(device, x, weight) if many_rows else None
        weight = self._staging.layout if self._staging else weight
        packing = weight.packing
        pairing = activation.pairing if activation else None
        is_halves = pairing == "halves"
        width = weight.n * (2 if is_pair and is_halves else 1)
        out = Layout.of_rows(width if pairing in (None, "none") else width // 2, x.dtype)
        loop, access = _loop_and_access(gpu, x, weight, out)
        variant = Variant(loop, access, x.dtype.itemsize, weight.k, width, weight.k_last)
        config = configs.choose(gpu, variant._replace(pairing=pairing, few_rows=few_rows))
        self._quantize = None
        if packing and loop == "scaled":
            self._quantize = QuantizeRows(device, groups, weight.k, packing)
            x = Layout.of_rows(self._quantize.row_bytes, torch.uint8)

        # Gate and up take the same columns of their halves. They share one MMA where one load can
        # feed it, and else have an accumulator each.
        tma, N = access == "tma", width // 2 if is_halves else width
        block_n = config.block_n // 2 if is_halves else config.block_n
        epilogue_n = min(config.epilogue_n, block_n // 2 if pairing == "interleaved" else block_n)
        is_joint = is_halves and (weight.k_last or not tma) and not is_pair
        has_two_mmas = is_pair or (is_halves and not is_joint)
        lora_in_loop = (
            tma and loop == "gemm" and bool(lora_b and lora_b.is_aligned and lora_b.is_dense)
        )
        self._flips_lora = False
        if lora_b and lora_in_loop and lora_b.k_last != weight.k_last:
            self._flips_lora, lora_b = True, lora_b.dense(weight.k_last)
        gathers_cheaply = not tma or (width <= configs.MAX_GATHER_N and not has_two_mmas)
        loop_gathers = may_gather and loop == "gemm" and gathers_cheaply
        self.gathers = loop_gathers or (may_gather and loop == "scaled")  # while it quantizes

        descriptors = {}
        if tma:
            tile = config._replace(block_n=block_n, epilogue_n=epilogue_n)
            in_loop = lora_b if lora_in_loop else None
            descriptors = _weight_descriptors(weight, in_loop, tile, is_joint)
            descriptors |= _out_descriptors(out, pairing, tile)
            if not loop_gathers:
                descriptors |= _x_descriptors(x, in_loop, tile, is_pair and not is_halves)
        # A flattened loop loads the next tile while it stores this one. Triton flattens only a
        # single inner loop, and with two accumulators ptxas would then serialize the MMAs.
        has_one_loop = loop != "dequant" and (lora_b is None or lora_in_loop)
        self._launch = Launch(
            gemm_kernel,
            config,
            device,
            descriptors,
            E=groups,
            K=x.n if loop == "scaled" else weight.k,
            N=N,
            R=lora_b.k if lora_b else 0,
            stride_x=x.strides[1],
            weight_strides=weight.strides,
            lora_strides=lora_b and lora_b.strides,
            packing=packing and weight.packed_sizes,
            LOOP=loop,
            MUST_WAIT=loop == "dequant" and triton_overwrites_running_operands(),
            PRECISION=configs.input_precision(out.dtype),
            K_LAST=weight.k_last,
            ALIGNED=weight.is_aligned,
            JOINT=is_joint,
            LORA_IN_LOOP=lora_in_loop,
            FLATTEN=tma and has_one_loop and not has_two_mmas,
            BLOCK_E=block_e(groups),
            BLOCK_N=block_n,
            EPILOGUE_N=epilogue_n,
            **as_constants(activation),
            **format_constants(packing.format if packing else None, gpu),
        )
        self._sizes = (config.block_m, weight.groups, triton.cdiv(N, block_n), weight.k)
        self._decodes_fp8 = loop == "dequant" and bool(
            packing and packing.format.elements_per_byte == 1
        )
        self._zeroes_unused = zeroes_unused

    def __call__(
        self,
        x: Tensor,  # [M,K], or [T,K] with `token_ids`
        weight: Weight,  # [E,K,N]
        offs: Tensor,  # [E]
        out: Tensor,  # [M,N], or [M,N/2] after a gated activation
        weight2: Weight | None = None,  # up's, in a pair
        token_ids: Tensor | None = None,  # [M]
        xa: Tensor | None = None,  # [M,R]
        lora_b: Tensor | None = None,  # [E,R,N]
        bias: Tensor | None = None,  # [E,N]
        probs: Tensor | None = None,  # [M]
        preact: Tensor | None = None,  # [M,N]
    ) -> None:
        data, table, scales, global_scale, _ = weight
        data2, table2 = (None, None) if weight2 is None else weight2[:2]
        x_block_scales = x_row_scales = None
        if self._quantize is not None:
            # In a dgrad the weight's scales lie along the sum, so they go into x.
            factors = scales if self._staging else None
            x, x_block_scales, x_row_scales = self._quantize(x, offs, token_ids, factors)
            token_ids = None
        elif self._decodes_fp8:
            data = data.view(torch.uint8)
        if self._flips_lora and lora_b is not None:
            lora_b = lora_b.mT.contiguous() if lora_b.is_contiguous() else lora_b.contiguous()
        M, (block_m, groups, tiles_n, K), launch = out.shape[0], self._sizes, self._launch
        max_tiles = (M // block_m + min(M, groups)) * tiles_n  # under any routing
        parts: Iterable[tuple[Tensor, int | None, int | None]] = ((data, None, None),)
        if self._staging is not None:
            parts, scales, global_scale = self._staging(weight, offs, M), None, None
        for part, group_begin, group_end in parts:
            for begin, end in tile_ranges(max_tiles, K, launch.programs):
                launch(
                    x, x_block_scales, x_row_scales, token_ids,
                    part, table, scales, global_scale, data2, table2, xa, lora_b,
                    bias, probs, preact, out, out if self._zeroes_unused else None,
                    offs, M, begin, end, group_begin, group_end,
                )  # fmt: skip


def _staging_for(device: torch.device, x: Layout, weight: Layout) -> Staging | None:
    gpu = problem.gpu_at(device)
    if weight.packing is None or (weight.k_last and _can_quantize_x(gpu, weight)):
        return None
    transposes = weight.packing.format.fp8_dgrad and _can_quantize_x(gpu, weight)
    staging = Staging(device, weight, x.dtype, transposes)
    return staging if staging.layout.groups else None


def _can_quantize_x(gpu: Gpu | None, weight: Layout) -> bool:
    assert weight.packing
    return weight.k <= MAX_ROW_LENGTH and weight.packing.format.has_matrix_units(gpu)


def _loop_and_access(
    gpu: Gpu | None, x: Layout, weight: Layout, out: Layout
) -> tuple[Kernel, Access]:
    """Where the matrix units take a weight's format, x is quantized too. Else it is decoded."""
    if weight.packing is None:
        return "gemm", access_for(gpu, x, weight, out)
    if not (weight.k_last and _can_quantize_x(gpu, weight)):
        return "dequant", access_for(gpu, x, out)
    # Beside FP8, TMA would pad FP4 as it loads, which takes lines of whole multiples of 128.
    return "scaled", "wide" if weight.packing.format.x_format else access_for(gpu, out)


def _x_descriptors(
    x: Layout, lora_b: Layout | None, tile: TileConfig, in_halves: bool
) -> dict[str, Any]:
    """`xa` takes x's place in the loop's last steps, so their descriptors are of one type."""
    block = (tile.block_m, tile.block_k)
    descriptors = {"x": rows_descriptor(x, *block, 2 if in_halves else None)}
    if lora_b:
        xa = Layout.of_rows(lora_b.k, x.dtype)
        descriptors["xa"] = rows_descriptor(xa, *block, 1 if in_halves else None)
    return descriptors


def _weight_descriptors(
    weight: Layout, lora_b: Layout | None, tile: TileConfig, is_joint: bool
) -> dict[str, Any]:
    block_k, block_n = tile.block_k, tile.block_n
    if packing := weight.packing:  # as its lines of bytes
        if not weight.k_last:
            weight, block_k, block_n = weight.mT, block_n, block_k
        weight = weight._replace(k=packing.line_bytes, dtype=torch.uint8)
        block_k //= packing.format.elements_per_byte
    matrices = {"weight": weight, "weight2": weight} | ({"lora_b": lora_b} if lora_b else {})
    return {
        name: weight_descriptor(layout, block_k, block_n, is_joint, weight.is_listed)
        for name, layout in matrices.items()
    }


def _out_descriptors(out: Layout, pairing: str | None, tile: TileConfig) -> dict[str, Any]:
    """Of one type, so that their stores share a buffer."""
    block, is_halves = (tile.block_m, tile.epilogue_n), pairing == "halves"
    preact = Layout.of_rows(out.n if pairing in (None, "none") else 2 * out.n, out.dtype)
    return {
        "preact": rows_descriptor(preact, *block, 2 if is_halves else None),
        "out": rows_descriptor(out, *block, 1 if is_halves else None),
    }
