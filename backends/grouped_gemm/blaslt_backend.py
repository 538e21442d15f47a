"""cuBLASLt or hipBLASLt through Transformer Engine: one call a group, over several streams."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from compat._backends.grouped_gemm.backend import (
    TakesQuantized,
    TakesRecipes,
    dtype_obstacles,
    recipe_obstacles,
)
from compat._backends.grouped_gemm.groups import PaddedGroups, finish_rows, group_sizes, safe_ends
from compat._backends.grouped_gemm.torch_backend import dequantizing_matmul
from compat._backends.layout import Weights, dense, dense_matrices, padded_size, shape_of, unpadded
from compat._backends.problem import Problem, gpu_of
from compat._backends.quantized.weight import QuantizedWeight
from compat._backends.split_k import is_at_risk, safe_ranges
from compat._quant import reference, scale_layouts
from compat._quant.formats import FORMATS
from compat._quant.packed import Packed
from compat._registry import capabilities
from compat._registry.kernel_support import (
    GEMM_LIBRARIES,
    GemmLibrary,
    library_obstacles,
    te_drops_split_k_tail,
    tf32_is_allowed,
)
from compat._registry.precision import padding_multiple
from compat._registry.signatures import adapt
from compat._te.export import to_te
from compat._te.objects import is_te
from compat._te.recipes import RECIPE_OPTIONS, quantize_groups, rowwise_quantizer, unscaled_fp8

TeGemm = Callable[[list[Any], list[Any], list[Tensor]], None]  # weights, rows and results
_TE_FORMATS = ("fp8", "mxfp8", "nvfp4")
_FP4_TENSORS = {
    f.scheme: f.te_tensor for f in FORMATS.values() if f.te_tensor and f.element == "e2m1"
}


class BlasLtBackend(TakesQuantized, TakesRecipes):
    takes_sequences = True

    def __init__(self, name: str) -> None:
        self.name = name
        self._library = GEMM_LIBRARIES[name]

    def obstacles(self, problem: Problem) -> list[str]:
        if obstacles := library_obstacles(self._library, problem.gpu):
            return obstacles
        if problem.format and problem.format not in _TE_FORMATS:
            return [f"it takes quantized weights only in {', '.join(_TE_FORMATS)}"]
        precision = problem.format or problem.recipe or problem.dtype_name
        weight = (problem.k, problem.n)
        obstacles += capabilities.obstacles("grouped_gemm", problem.gpu, precision, weight)
        others: tuple[torch.dtype, ...] = (torch.float16, torch.float32)
        if precision in _FP4_TENSORS:  # TE refuses FP16 output from an FP4 GEMM
            others = (torch.float32,) if self._library.groups_fp4 else ()
        obstacles += dtype_obstacles(problem, torch.bfloat16, *others)
        if problem.format:
            # A format is named as its capability is, and has no RHT or stochastic rounding.
            return obstacles or capabilities.obstacles(
                problem.format, problem.gpu, options=RECIPE_OPTIONS
            )
        if problem.recipe:
            return obstacles or recipe_obstacles(problem)
        if problem.dtype == torch.float32 and self._library.always_tf32 and not tf32_is_allowed():
            obstacles.append(
                "Transformer Engine rounds float32 operands to TF32; "
                "allow that with torch.set_float32_matmul_precision('high')"
            )
        return obstacles

    def syncs(self, problem: Problem) -> bool:
        return True

    def matmul(self, x: Tensor, weight: Weights, offs: Tensor, bias: Tensor | None) -> Tensor:
        alignment, rows, n = self._library.row_alignment, len(x), shape_of(weight)[2]
        matrices, transposed = dense_matrices(weight, alignment)
        out = x.new_empty(rows, padded_size(n, x, alignment))
        sizes = group_sizes(offs, rows)
        *results, unused = out.split(sizes)
        _grouped_gemm(
            matrices,
            dense(x, alignment).split(sizes),
            results,
            sizes[:-1],
            layout="TN" if transposed else "NN",
            bias=None if bias is None else dense(bias, alignment).unbind(),
        )
        unused.zero_()
        return unpadded(out, rows, n)

    def matmul_quantized(
        self, x: Tensor, weight: QuantizedWeight, offs: Tensor, bias: Tensor | None
    ) -> Tensor:
        if weight._k_last:  # BLAS sums only along the blocks
            return dequantizing_matmul(x, weight, offs, bias)
        packed, gpu = weight._packed, gpu_of(x)
        multiple = padding_multiple(weight.format, gpu.arch if gpu else None)
        groups = PaddedGroups(offs, len(x), multiple, x.device)
        gemm = partial(self.te_gemm, sizes=groups.sizes, layout="TN", split_accumulator=True)
        if not groups.sizes:
            return x.new_zeros(len(x), weight.shape[2])
        if packed.format.has_fnuz_variant:
            out = _fp8_gemm(x, packed, groups, gemm)
        else:
            out = _microscaled_gemm(x, packed, groups, gemm, self._library)
        return (out if bias is None else finish_rows(out, safe_ends(x, offs), bias)).to(x.dtype)

    def quantize_groups(self, rows: Tensor, sizes: list[int], quantizer: Any) -> list[Any]:
        return quantize_groups(rows, sizes, quantizer, self._library.wants_contiguous_groups)

    def te_gemm(
        self,
        a: Sequence[Any],
        b: Sequence[Any],
        results: Sequence[Tensor],
        sizes: list[int],
        layout: str,
        split_accumulator: bool,
    ) -> None:
        if self._library.groups_fp4 or not any(is_te(a[0], name) for name in _FP4_TENSORS.values()):
            _grouped_gemm(a, b, results, sizes, layout=layout, split_accumulator=split_accumulator)
            return
        for a_matrix, b_matrix, result in zip(a, b, results, strict=True):
            adapt("general_gemm")(a_matrix, b_matrix, result.dtype, layout=layout, out=result)

    def wgrad(self, a: Tensor, b: Tensor, offs: Tensor) -> Tensor:
        shape = (len(offs), a.shape[1], b.shape[1])
        alignment = self._library.row_alignment
        a, b = dense(a, alignment), dense(b, alignment)
        out = a.new_empty(len(offs), a.shape[1], b.shape[1])
        sizes, results = group_sizes(offs, len(a)), out.unbind()
        a_groups, b_groups, sizes = list(a.split(sizes)), list(b.split(sizes)), sizes[:-1]
        tails = []
        if te_drops_split_k_tail(gpu_of(a)):
            for group in [group for group, size in enumerate(sizes) if is_at_risk(size)]:
                body, tail = safe_ranges(sizes[group])
                tails.append((results[group], a_groups[group][tail], b_groups[group][tail]))
                a_groups[group], b_groups[group] = a_groups[group][body], b_groups[group][body]
                sizes[group] = body.stop
        _grouped_gemm(b_groups, a_groups, results, sizes, layout="NT")
        for result, a_tail, b_tail in tails:
            result.addmm_(a_tail.T, b_tail)
        for result, size in zip(results, sizes, strict=True):
            if size == 0:
                result.zero_()
        return unpadded(out, *shape)


def _fp8_gemm(x: Tensor, packed: Packed, groups: PaddedGroups, gemm: TeGemm) -> Tensor:
    """TE takes one scale a tensor. So it multiplies unscaled qdata, and the scales come after."""
    n, rows = packed.qdata.shape[1], groups.pad(x).float()
    rows = scale_layouts.padded(rows, len(rows), packed.qdata.shape[2])
    qdata, row_scales = reference.encode(packed.format, rows)
    weights = [groups.pad_matrix(packed.qdata[e].view(torch.uint8)) for e in groups.experts]
    out = rows.new_empty(len(rows), groups.round_up(n))
    results = list(out.split(groups.sizes))
    gemm(unscaled_fp8(weights), unscaled_fp8(list(qdata.split(groups.sizes))), results)
    for expert, result in zip(groups.experts, results, strict=True):
        result[:, :n] *= packed.scales[expert]
    return groups.unpad(out.mul_(row_scales), n)


def _microscaled_gemm(
    x: Tensor, packed: Packed, groups: PaddedGroups, gemm: TeGemm, library: GemmLibrary
) -> Tensor:
    n, quantizer = packed.qdata.shape[1], rowwise_quantizer(packed.format)
    used = _padded(packed, groups.experts, groups.round_up(n), groups.round_up(packed.k))
    ratios = None
    if used.global_scale is not None and used.has_halves:  # TE takes one, so the rest comes after
        amax = reference.to_amax(used.format, used.global_scale)
        largest = amax.amax(1, keepdim=True)
        ratios = (amax / largest).nan_to_num_(0).repeat_interleave(n // 2, 1)
        used = used._replace(global_scale=largest, format=FORMATS["nvfp4"])
    weights = to_te(used, x.dtype, library.swizzles_scales)
    rows = quantize_groups(groups.pad(x), groups.sizes, quantizer, library.wants_contiguous_groups)
    out = x.new_empty(sum(groups.sizes), groups.round_up(n))
    gemm(weights, rows, results := list(out.split(groups.sizes)))
    for result, ratio in zip(results, () if ratios is None else ratios, strict=False):
        result[:, :n] *= ratio
    return groups.unpad(out, n)


def _padded(packed: Packed, experts: list[int], n: int, k: int) -> Packed:
    """These experts' weights, padded to `[n,k]`."""
    groups, lines, length = packed.qdata.shape
    if (len(experts), n, k) == (groups, lines, packed.k):
        return packed
    larger = Packed.zeros(packed.format, len(experts), n, k, packed.qdata.device)
    for index, expert in enumerate(experts):
        larger.qdata[index, :lines, :length] = packed.qdata[expert]
    larger.scales[:, : packed.scales.shape[1], :lines] = packed.scales[experts]
    global_scale = None if packed.global_scale is None else packed.global_scale[experts]
    return larger._replace(global_scale=global_scale)


def _grouped_gemm(
    a: Sequence[Any],
    b: Sequence[Any],
    results: Sequence[Tensor],
    sizes: list[int],
    *,
    layout: str,
    bias: Sequence[Tensor] | None = None,
    split_accumulator: bool = False,
) -> None:
    """BLAS is column-major, so each result is `b @ a`; a "T" in `layout` transposes a, then b."""
    # Empty groups are left out: TE's releases differ on them, and some hang if all are empty.
    splits = [size for size in sizes if size]
    if not splits:
        return
    adapt("general_grouped_gemm")(
        list(compress(a, sizes)),
        list(compress(b, sizes)),
        list(compress(results, sizes)),
        [None] * len(splits),
        results[0].dtype,
        layout=layout,
        m_splits=splits,
        bias=None if bias is None else list(compress(bias, sizes)),
        use_bias=bias is not None,
        use_split_accumulator=split_accumulator,
    )
