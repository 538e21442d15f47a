"""The tile configs to try. They follow from a GPU's limits, and not from the table."""

from typing import NamedTuple

from compat._backends.kernels import tuned
from compat._backends.kernels.configs import TileConfig, Variant, next_power_of_2

# BLOCK_M, BLOCK_N and warps, the likeliest first, since the time may not reach the last.
_TILES = (
    *((128, 256, 8), (128, 128, 4), (256, 256, 8), (256, 128, 8)),
    *((128, 128, 8), (64, 256, 4), (64, 128, 4), (64, 64, 4)),
)
_FEW_ROWS_TILES = ((64, 128, 4), (32, 128, 4), (64, 64, 4), (16, 128, 4), (64, 256, 4), (32, 64, 4))
_MAX_ACCUMULATORS = 128  # for each thread; more would spill


class Limits(NamedTuple):
    shared_memory: int  # bytes, for one program
    warp_size: int


def first_round(variant: Variant, limits: Limits) -> list[TileConfig]:
    """Each tile with 128 bytes of K, and the likeliest with another depth too."""
    tiles = _FEW_ROWS_TILES if variant.few_rows else _TILES
    depth = 128 // _itemsize(variant)
    other = depth * 2 if variant.few_rows else depth // 2
    found = []
    for block_k, (block_m, block_n, warps) in (
        *((depth, tile) for tile in tiles),
        *((other, tile) for tile in tiles[:4]),
    ):
        # TMA stores from shared memory, which a narrower epilogue leaves to the main loop.
        epilogue_n = block_n // 2 if variant.access == "tma" else block_n
        one = TileConfig(block_m, block_n, block_k, warps, 2, 1, epilogue_n)
        two = _filled(one._replace(programs_per_unit=2), variant, limits)
        has_room = block_m * block_n <= 128 * 128 and two.num_stages >= min(3, _max_stages(limits))
        found.append(two if has_room else _filled(one, variant, limits))
    return [config for config in found if _is_plausible(config, variant, limits)]


def neighbors(config: TileConfig, variant: Variant, limits: Limits) -> list[TileConfig]:
    """The same tile, with one other setting a step up or down, or with less shared memory."""
    config = config._replace(epilogue_n=min(config.epilogue_n, config.block_n))
    found = [config._replace(num_stages=config.num_stages - 1, epilogue_n=config.epilogue_n // 2)]
    for step, factor in ((-1, 0.5), (1, 2)):
        refilled = (
            config._replace(block_k=int(config.block_k * factor)),
            config._replace(programs_per_unit=max(config.programs_per_unit + step, 1)),
        )
        found += [
            config._replace(num_stages=config.num_stages + step),
            config._replace(epilogue_n=int(config.epilogue_n * factor)),
            config._replace(num_warps=int(config.num_warps * factor)),
            *(_filled(other, variant, limits) for other in refilled if other != config),
        ]
    return [other for other in found if _is_plausible(other, variant, limits)]


def _filled(config: TileConfig, variant: Variant, limits: Limits) -> TileConfig:
    """With as many stages as its share of shared memory holds."""
    room = limits.shared_memory // config.programs_per_unit
    if variant.access == "tma":
        room -= config.block_m * config.epilogue_n * variant.itemsize
    stages = min(room // _stage_bytes(config, variant), _max_stages(limits))
    return config._replace(num_stages=max(stages, 2))


def _max_stages(limits: Limits) -> int:
    return 2 if limits.warp_size == 64 else 4  # AMD's pipeliner is built around two


def _itemsize(variant: Variant) -> int:
    return 1 if variant.kernel == "scaled" else variant.itemsize


def _stage_bytes(config: TileConfig, variant: Variant) -> int:
    weight_itemsize = 1 if variant.kernel == "dequant" else _itemsize(variant)
    return (config.block_m * _itemsize(variant) + config.block_n * weight_itemsize) * config.block_k


def _is_plausible(config: TileConfig, variant: Variant, limits: Limits) -> bool:
    """Lenient: Triton refuses what does not fit after all."""
    threads = config.num_warps * limits.warp_size
    buffers = config.num_stages - (variant.access != "tma")
    return (
        all(is_valid(getattr(config, name)) for name, is_valid in tuned.CONFIG.items())
        and config.num_stages >= 2
        and 4 <= config.num_warps <= 8
        and config.block_m * config.block_n <= _MAX_ACCUMULATORS * threads
        and config.epilogue_n <= config.block_n <= max(64, next_power_of_2(variant.n))
        and buffers * _stage_bytes(config, variant) <= limits.shared_memory
    )
