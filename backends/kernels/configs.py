"""Every kernel's tile configs, and the choice among them. Nothing is autotuned at run time.

The TMA and narrow GEMM configs were timed on an H100. The other GEMM configs are conventional, and
checked only to fit each GPU's registers and shared memory. `benchmarks/tune_tiles.py` compares
candidates.
"""

from typing import Literal, NamedTuple

import torch
from torch import Tensor

from compat._backends.problem import Problem
from compat._environment.report import Gpu
from compat._registry.kernel_support import has_ragged_tma, has_small_shared_memory, tf32_is_allowed

# How operands are loaded: by TMA, in 16-byte vectors, or element by element.
Access = Literal["tma", "wide", "narrow"]
TMA_ALIGNMENT = 16  # bytes
_VECTOR_MULTIPLE = 16  # elements; Triton vectorizes only for sizes and strides that have it
_FEW_ROWS = 32  # per group
_MIN_BLOCK = 64  # of Hopper's matrix instruction
_MAX_BLOCK_RANK = 64
_QUANTIZE_ELEMENTS = 4096  # for four warps


class TileConfig(NamedTuple):
    block_m: int
    block_n: int
    block_k: int
    num_warps: int
    num_stages: int
    programs_per_unit: int = 1  # per SM, or per CU on AMD


DENSE_LORA = {  # by the kernel's name in `dense_lora`
    "shrink_expand": TileConfig(64, 128, 256, num_warps=4, num_stages=4),
    "wgrads": TileConfig(128, 64, 16, num_warps=4, num_stages=4, programs_per_unit=2),
    "add": TileConfig(64, 128, 16, num_warps=4, num_stages=1, programs_per_unit=64),
    "dgrad_wgrad": TileConfig(64, 512, 16, num_warps=8, num_stages=3),
    "reduce_partials": TileConfig(8, 256, 16, num_warps=4, num_stages=1, programs_per_unit=4),
}

_TMA = TileConfig(128, 256, 64, num_warps=8, num_stages=4)
# With so few rows, reading the weights is the whole cost, and more tiles keep more loads going.
_TMA_FEW_ROWS = TileConfig(64, 128, 128, num_warps=4, num_stages=4)
_WIDE = {
    "sm_90": TileConfig(128, 256, 64, num_warps=8, num_stages=3),
    "gfx950": TileConfig(256, 128, 64, num_warps=8, num_stages=2),
    "gfx942": TileConfig(128, 128, 64, num_warps=4, num_stages=2),
}
_WIDE_ELSEWHERE = TileConfig(128, 128, 32, num_warps=8, num_stages=3, programs_per_unit=2)
# Each element has an address of its own, so larger tiles run out of registers.
_NARROW = TileConfig(128, 64, 32, num_warps=8, num_stages=3, programs_per_unit=2)
_FLOAT32 = TileConfig(64, 64, 16, num_warps=4, num_stages=3, programs_per_unit=3)

# Two programs on an SM take turns: one decodes while the other multiplies.
_DEQUANT_TMA = TileConfig(128, 128, 64, num_warps=4, num_stages=3, programs_per_unit=2)
_DEQUANT_TMA_FEW_ROWS = TileConfig(64, 128, 128, num_warps=4, num_stages=3, programs_per_unit=2)
_DEQUANT = TileConfig(64, 128, 64, num_warps=8, num_stages=2, programs_per_unit=2)
_SCALED_TMA = TileConfig(128, 256, 128, num_warps=8, num_stages=4)
_SCALED_TMA_FEW_ROWS = TileConfig(64, 128, 256, num_warps=4, num_stages=4)
_SCALED = TileConfig(128, 128, 128, num_warps=8, num_stages=2)

SKINNY_GEMM = TileConfig(64, 16, 128, num_warps=4, num_stages=3, programs_per_unit=4)
SKINNY_WGRAD = TileConfig(128, 16, 64, num_warps=4, num_stages=3, programs_per_unit=4)
SORT = TileConfig(1, 4096, 1, num_warps=16, num_stages=1, programs_per_unit=2)
PERMUTE = TileConfig(8, 256, 1, num_warps=4, num_stages=1, programs_per_unit=12)
ACT_FORWARD = TileConfig(8, 256, 1, num_warps=4, num_stages=1, programs_per_unit=12)
ACT_BACKWARD = TileConfig(4, 256, 1, num_warps=4, num_stages=1, programs_per_unit=12)


def access_for(problem: Problem, *operands: Tensor) -> Access:
    """The fastest way to load that the GPU and these operands' layouts allow."""
    if any(tensor.stride(-1) != 1 or tensor.data_ptr() % TMA_ALIGNMENT for tensor in operands):
        return "narrow"
    strides = [stride for tensor in operands for stride in tensor.stride()[:-1]]
    itemsize = problem.dtype.itemsize
    fits_tma = all(stride and stride * itemsize % TMA_ALIGNMENT == 0 for stride in strides)
    if fits_tma and itemsize == 2 and has_ragged_tma(problem.gpu):
        return "tma"
    is_wide = all(size % _VECTOR_MULTIPLE == 0 for size in (problem.k, problem.n, *strides))
    return "wide" if is_wide else "narrow"


def input_precision(dtype: torch.dtype) -> str:
    return "tf32" if dtype == torch.float32 and tf32_is_allowed() else "ieee"


def default(problem: Problem, access: Access) -> TileConfig:
    """The GEMM config that does not depend on the problem's sizes."""
    if problem.dtype == torch.float32:
        return _FLOAT32
    if access != "wide":
        return _TMA if access == "tma" else _NARROW
    return _WIDE.get(problem.gpu.arch if problem.gpu else "", _WIDE_ELSEWHERE)


def for_gemm(problem: Problem, access: Access) -> TileConfig:
    few_rows = problem.rows <= _FEW_ROWS * problem.groups
    config = _TMA_FEW_ROWS if access == "tma" and few_rows else default(problem, access)
    return _shrunk(config, _MIN_BLOCK if few_rows else config.block_m, problem.n)


def for_wgrad(problem: Problem, access: Access) -> TileConfig:
    return _shrunk(default(problem, access), problem.k, problem.n)


def for_interleaved(config: TileConfig) -> TileConfig:
    """Without TMA, splitting gate from up leaves too few registers for a larger tile."""
    return _shrunk(config, 128, 128)


def for_dequant(rows: int, groups: int, tma: bool) -> TileConfig:
    if not tma:
        return _DEQUANT
    return _DEQUANT_TMA_FEW_ROWS if rows <= _FEW_ROWS * groups else _DEQUANT_TMA


def for_scaled(rows: int, groups: int, tma: bool) -> TileConfig:
    if not tma:
        return _SCALED
    return _SCALED_TMA_FEW_ROWS if rows <= _FEW_ROWS * groups else _SCALED_TMA


def for_rank(config: TileConfig, rank: int, gpu: Gpu | None) -> TileConfig:
    """A skinny kernel's config, widened to the rank."""
    block_n = min(next_power_of_2(rank), _MAX_BLOCK_RANK)
    if block_n > config.block_n and has_small_shared_memory(gpu):
        # With asynchronous copies, which AMD's TE can switch on, every stage has a buffer.
        config = config._replace(num_stages=2)
    num_warps = 8 if block_n == _MAX_BLOCK_RANK else config.num_warps
    return config._replace(block_n=block_n, num_warps=num_warps)


def for_quantize(row_length: int) -> TileConfig:
    """A tile holds whole rows."""
    block_n = next_power_of_2(row_length)
    block_m = max(_QUANTIZE_ELEMENTS // block_n, 1)
    num_warps = min(max(block_n // _QUANTIZE_ELEMENTS, 1) * 4, 16)
    return TileConfig(block_m, block_n, 1, num_warps, num_stages=1, programs_per_unit=64)


def next_power_of_2(number: int) -> int:
    return 1 << (number - 1).bit_length()


def _shrunk(config: TileConfig, m: int, n: int) -> TileConfig:
    """No larger than an `[m,n]` output needs, such as a LoRA matrix."""
    block_m = min(config.block_m, max(_MIN_BLOCK, next_power_of_2(m)))
    block_n = min(config.block_n, max(_MIN_BLOCK, next_power_of_2(n)))
    num_warps = 4 if block_m == _MIN_BLOCK else config.num_warps
    return config._replace(block_m=block_m, block_n=block_n, num_warps=num_warps)
