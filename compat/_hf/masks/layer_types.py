"""What is known of layer types and of families, as data, and `register_layer_type`."""

from collections.abc import Mapping
from typing import Literal, NamedTuple, get_args

from compat._utils.errors import InvalidType, InvalidValue, did_you_mean
from compat._utils.handle import Handle

Kind = Literal["full", "sliding", "chunked", "padding_2d", "none"]
# "counts" is the 2-D running count of real tokens that indexed attention takes from 5.26.
Mask = Kind | Literal["counts"]

_TYPES_BY_MASK: dict[Mask, tuple[str, ...]] = {
    "full": ("full_attention", "attention", "hybrid"),
    "sliding": (
        "sliding_attention",
        "hybrid_sliding",
        "compressed_sparse_attention",
        "heavily_compressed_attention",
    ),
    "chunked": ("chunked_attention",),
    "counts": (
        "indexed_attention",
        "deepseek_sparse_attention",
        "qwen_sparse_attention",
        "minimax_m3_sparse",
    ),
    "padding_2d": ("linear_attention", "conv", "mamba", "recurrent"),
    "none": ("moe", "mlp"),
}
BUILT_IN = {name: mask for mask, names in _TYPES_BY_MASK.items() for name in names}
_registered: list[tuple[str, Kind]] = []


class Family(NamedTuple):
    """Where a model type departs from what its config and the names in its code suggest."""

    every_layer: Kind | None = None
    same_mask_for_all: bool = False
    window_narrows_full_layers: bool = False
    layer_count: str = "num_hidden_layers"
    # The keys of the dict in which its layers take their masks: the 4-D one, then the 2-D one.
    mask_keys: tuple[str, str] | None = None
    no_kinds: str | None = None  # why no list of kinds describes it
    # Why its masks cannot be built, and the config's flag for that, if it depends on one.
    own_masks: str | None = None
    own_masks_flag: str | None = None


FAMILIES: Mapping[str, Family] = {
    "deepseek_v4": Family(mask_keys=("sliding_attention", "compression")),
    "falcon": Family(own_masks="folds ALiBi into its mask", own_masks_flag="alibi"),
    "falcon_mamba": Family(every_layer="padding_2d"),
    "git": Family(no_kinds="puts its image tokens into its mask"),
    "hrm_text": Family(no_kinds="cycles through two stacks of layers"),
    "longcat_flash": Family(layer_count="num_layers"),
    "mamba": Family(every_layer="padding_2d"),
    "mamba2": Family(every_layer="padding_2d"),
    "minimax": Family(window_narrows_full_layers=True),
    "mpt": Family(own_masks="inverts its mask"),
    "qwen4_exp_text": Family(same_mask_for_all=True),
    "recurrent_gemma": Family(same_mask_for_all=True),
    "rwkv": Family(every_layer="none"),
    "xlstm": Family(every_layer="none"),
    "zamba": Family(same_mask_for_all=True),
    "zamba2": Family(same_mask_for_all=True),
    "zaya": Family(mask_keys=("causal", "conv")),
}


def family_of(config: object) -> Family:
    return FAMILIES.get(getattr(config, "model_type", ""), Family())


def register_layer_type(name: str, kind: Kind) -> Handle:
    """Say which mask the layers of this type take, in every model. The latest call counts."""
    if not isinstance(name, str):
        raise InvalidType(f"A layer type is a string, as in config.layer_types; got {name!r}.")
    if kind not in get_args(Kind):
        raise InvalidValue(f"{kind!r} is not a kind of mask. Use one of {get_args(Kind)}.")
    entry = (name, kind)
    _registered.append(entry)

    def undo() -> None:
        _registered[:] = [other for other in _registered if other is not entry]

    return Handle(undo)


def registered_kind(layer_type: str) -> Kind | None:
    return dict(_registered).get(layer_type)


def built_in_mask(layer_type: str) -> Mask:
    if layer_type not in BUILT_IN:
        raise InvalidValue(
            f"The layer type {layer_type!r} is unknown.{did_you_mean(str(layer_type), BUILT_IN)} "
            f"Say which mask it takes with compat.register_layer_type({layer_type!r}, kind), "
            f"where kind is one of {get_args(Kind)}."
        )
    return BUILT_IN[layer_type]
