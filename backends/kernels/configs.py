"""Every kernel's tile configs, and the choice among them.

Hopper's were timed on an H100. The others are conventional, and checked only to fit each GPU's
registers and shared memory, until `compat tune` has timed them there.
"""

from typing import Literal, NamedTuple

import torch

from compat._backends.kernels import tuned
from compat._environment.report import Gpu
from compat._quant.formats import Format
from compat._registry.kernel_support import has_small_shared_memory, tf32_is_allowed

# How operands are loaded: by TMA, in 16-byte vectors, or element by element.
Access = Literal["tma", "wide", "narrow"]
Kernel = Literal["gemm", "dequant", "scaled", "wgrad"]  # the first three are main loops of `Gemm`
TMA_ALIGNMENT = 16  # bytes
FEW_ROWS = 32  # per group
# Per group, from which staging a quantized weight beats decoding it in the main loop.
MANY_ROWS, MANY_ROWS_FOR_FP8_DGRAD = 400, 192
MAX_STAGED_BYTES = 2**30  # also keeps offsets into them within int32
MAX_EXPERTS = 2**12  # whose counts the sort can hold in shared memory
# Gathering slows a TMA main loop by 7%. For a wider output, that costs more than a permute.
MAX_GATHER_N = 3072
MAX_ONE_PASS_RANK = 16  # above it, a dgrad's partial sums cost more traffic than a second pass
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
    epilogue_n: int = 256  # the most columns that are stored at once


class Variant(NamedTuple):
    """All that a GEMM's or wgrad's config is chosen by, on one GPU."""

    kernel: Kernel
    access: Access
    itemsize: int  # of x, or of a wgrad's operands
    k: int  # of the weight, or of a wgrad's result as it is stored
    n: int
    k_last: bool = False
    pairing: str | None = None  # of the activation in its epilogue
    few_rows: bool = False


# By kernel, access and a qualifier: "few rows", an architecture, or "" for all else.
TILES: dict[tuple[Kernel, Access, str], TileConfig] = {
    ("gemm", "tma", ""): TileConfig(128, 256, 64, 8, 4, epilogue_n=128),
    # Reading the weights is then the whole cost, and more tiles keep more loads going.
    ("gemm", "tma", "few rows"): TileConfig(64, 128, 128, 4, 4, epilogue_n=64),
    ("gemm", "wide", "sm_90"): TileConfig(128, 256, 64, 8, 3, epilogue_n=128),
    ("gemm", "wide", "gfx950"): TileConfig(256, 128, 64, 8, 2),
    ("gemm", "wide", "gfx942"): TileConfig(128, 128, 64, 4, 2),
    ("gemm", "wide", ""): TileConfig(128, 128, 32, 8, 3, programs_per_unit=2),
    # Each element has an address of its own, so larger tiles run out of registers.
    ("gemm", "narrow", ""): TileConfig(128, 64, 32, 8, 3, programs_per_unit=2),
    # Two programs on an SM take turns: one decodes while the other multiplies.
    ("dequant", "tma", ""): TileConfig(128, 128, 64, 4, 3, programs_per_unit=2),
    ("dequant", "tma", "few rows"): TileConfig(64, 128, 128, 4, 3, programs_per_unit=2),
    ("dequant", "wide", ""): TileConfig(64, 128, 64, 8, 2, programs_per_unit=2),
    ("scaled", "tma", ""): TileConfig(128, 256, 128, 8, 4, epilogue_n=128),
    ("scaled", "tma", "few rows"): TileConfig(64, 128, 256, 4, 4, epilogue_n=64),
    ("scaled", "wide", ""): TileConfig(128, 128, 128, 8, 2, epilogue_n=64),
}
FLOAT32 = TileConfig(64, 64, 16, 4, 3, programs_per_unit=3)
SKINNY_GEMM = TileConfig(128, 16, 64, 4, 4, programs_per_unit=4)
SKINNY_WGRAD = TileConfig(64, 16, 64, 4, 5, programs_per_unit=64)
SKINNY_WGRAD_AND_DGRAD = TileConfig(256, 16, 64, 4, 3, programs_per_unit=32)
ACTIVATION_GRAD = TileConfig(8, 256, 1, 8, 1, programs_per_unit=64)
SORT = TileConfig(1, 128, 1, 4, 1, programs_per_unit=2)
PERMUTE = TileConfig(4, 512, 1, 8, 1, programs_per_unit=64)
SUM = TileConfig(4, 512, 1, 4, 1, programs_per_unit=8)
DECODE = TileConfig(16, 256, 1, 4, 1, programs_per_unit=512)
TRANSPOSE = TileConfig(128, 128, 1, 4, 1, programs_per_unit=64)
ADDRESSES = TileConfig(1, 64, 1, 1, 1)
DENSE_LORA = {  # by the kernel's name in `dense_lora`
    "shrink_expand": TileConfig(64, 128, 256, num_warps=4, num_stages=4),
    "wgrads": TileConfig(128, 64, 16, num_warps=4, num_stages=4, programs_per_unit=2),
    "add": TileConfig(64, 128, 16, num_warps=4, num_stages=1, programs_per_unit=64),
    "dgrad_wgrad": TileConfig(64, 512, 16, num_warps=8, num_stages=3),
    "reduce_partials": TileConfig(8, 256, 16, num_warps=4, num_stages=1, programs_per_unit=4),
}


def choose(gpu: Gpu | None, variant: Variant) -> TileConfig:
    entry = tuned.for_gpu(gpu).tiles.get(tuned.key_of(variant))
    return TileConfig(**entry) if entry else default(gpu, variant)


def default(gpu: Gpu | None, variant: Variant) -> TileConfig:
    kernel, access, itemsize, k, n, _, pairing, few_rows = variant
    is_quantized = kernel in ("dequant", "scaled")
    row = (kernel, "tma" if access == "tma" else "wide") if is_quantized else ("gemm", access)
    qualifiers = ("few rows" if few_rows else None, gpu and gpu.arch, "")
    config = next(TILES[key] for name in qualifiers if (key := (*row, name)) in TILES)
    if is_quantized:
        return config
    config = FLOAT32 if itemsize == 4 else config
    if pairing == "interleaved" and access != "tma":  # splitting gate from up takes registers
        config = _shrunk(config, 128, 128)
    return _shrunk(config, k if kernel == "wgrad" else 1 if few_rows else config.block_m, n)


def has_many_rows(format: Format, rows: int, groups: int) -> bool:
    return rows >= groups * (MANY_ROWS_FOR_FP8_DGRAD if format.fp8_dgrad else MANY_ROWS)


def input_precision(dtype: torch.dtype) -> str:
    return "tf32" if dtype == torch.float32 and tf32_is_allowed() else "ieee"


def for_rank(config: TileConfig, rank: int, gpu: Gpu | None) -> TileConfig:
    """A skinny kernel's config, widened to the rank."""
    block_n = min(next_power_of_2(rank), _MAX_BLOCK_RANK)
    if has_small_shared_memory(gpu):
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
