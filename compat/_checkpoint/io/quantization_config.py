"""What a model's config files say of its quantization, and whether that scheme is read."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from compat._checkpoint.io.pickles import TORCH_DTYPES

CONFIG, MODELOPT_CONFIG = "config.json", "hf_quant_config.json"
KEY = "quantization_config"
METHODS = ("fp8", "mxfp8", "mxfp4", "modelopt", "compressed-tensors")
_MODELOPT_ALGORITHMS = (
    "NVFP4",
    "W4A16_NVFP4",
    "FP8",
    "FP8_PER_CHANNEL_PER_TOKEN",
    "FP8_PB_WO",
    "MXFP8",
    "MXFP4",
    "W4A16_MXFP4",
)
_COMPRESSED_FORMATS = (
    "float-quantized",
    "naive-quantized",
    "pack-quantized",
    "mxfp4-pack-quantized",
    "nvfp4-pack-quantized",
    "mxfp8-quantized",
)
_COMPRESSED_TYPES = (("float", 8), ("float", 4), ("int", 4))
# Each method's list of the layers that it leaves plain.
_SKIP_LISTS = ("modules_to_not_convert", "ignored_layers", "ignore", "exclude_modules")


class Configs(NamedTuple):
    """The contents of the two files, each empty if it is absent."""

    model: Mapping[str, Any] = {}
    modelopt: Mapping[str, Any] = {}

    @property
    def quantization(self) -> dict[str, Any]:
        """The quantization config. Multimodal models nest it, and older ModelOpt keeps it apart."""
        settings = {**(self.modelopt.get("quantization") or {})}
        for part in self._parts:
            settings |= part.get(KEY) or {}
        if (
            "quant_algo" in settings
            and str(settings.get("quant_method", "modelopt"))[:8] == "modelopt"
        ):
            settings["quant_method"] = "modelopt"
        return settings

    @property
    def dtype(self) -> torch.dtype | None:
        names = (part.get("dtype") or part.get("torch_dtype") for part in reversed(self._parts))
        return next(filter(None, (TORCH_DTYPES.get(f"torch.{name}") for name in names)), None)

    def leaving_plain(self, layers: Sequence[str]) -> "Configs":
        """A copy that names these layers as not quantized. Loaders would look for their scales."""
        result = copy.deepcopy(self)
        configs = [result.modelopt.get("quantization"), *(part.get(KEY) for part in result._parts)]
        for settings in filter(None, configs) if layers else ():
            # The others skip a head by default, but only as long as they have no list.
            if settings.get("quant_method") == "compressed-tensors":
                settings["ignore"] = settings.get("ignore") or []
            for names in (settings.get(field) for field in _SKIP_LISTS):
                if isinstance(names, list):
                    names += [layer for layer in layers if layer not in names]
        return result

    @property
    def _parts(self) -> list[Mapping[str, Any]]:
        return [self.model.get("text_config") or {}, self.model]


def unread_scheme(settings: Mapping[str, Any]) -> str | None:
    """What the quantization config asks for that is not read, in words. None if all is."""
    method = settings.get("quant_method")
    if method == "modelopt":
        return next(_unread_of_modelopt(settings), None)
    if method == "compressed-tensors":
        return next(_unread_of_compressed(settings), None)
    return None if method is None or method in METHODS else f"the quant_method {method!r}"


def stated_blocks(settings: Mapping[str, Any]) -> list[tuple[int, int]] | None:
    """The blocks that share a scale, besides whole rows and matrices. None if it does not say."""
    if settings.get("quant_method") == "modelopt":
        sizes = {layer.get("group_size") or 128 for layer in _modelopt_layers(settings)}
        return [(1, 32), *((size, size) for size in sizes)]
    if settings.get("quant_method") == "compressed-tensors":
        groups = (group["weights"] for group in _weight_groups(settings))
        blocks = (
            weights.get("block_structure") or (1, weights.get("group_size") or 0)
            for weights in groups
        )
        return [(rows, columns) for rows, columns in blocks]
    if "weight_block_size" not in settings:
        return None
    return [(rows, columns) for rows, columns in filter(None, [settings["weight_block_size"]])]


def _modelopt_layers(settings: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    is_mixed = settings.get("quant_algo") == "MIXED_PRECISION"
    return [*(settings.get("quantized_layers") or {}).values()] if is_mixed else [settings]


def _weight_groups(settings: Mapping[str, Any]) -> list[dict[str, Any]]:
    groups = (settings.get("config_groups") or {}).values()
    return [group for group in groups if isinstance(group, dict) and group.get("weights")]


def _unread_of_modelopt(settings: Mapping[str, Any]) -> Iterator[str]:
    for layer in _modelopt_layers(settings):
        if (algorithm := layer.get("quant_algo")) not in (*_MODELOPT_ALGORITHMS, None):
            yield f"ModelOpt's quant_algo {algorithm!r}"
        if layer.get("pre_quant_scale"):
            yield "ModelOpt's pre_quant_scale"


def _unread_of_compressed(settings: Mapping[str, Any]) -> Iterator[str]:
    if (settings.get("transform_config") or {}).get("config_groups"):
        yield "compressed-tensors' transforms (transform_config)"
    if (sparsity := (settings.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        yield f"compressed-tensors' sparsity format {sparsity!r}"
    for name, group in (settings.get("config_groups") or {}).items():
        if not isinstance(group, dict):
            yield f"compressed-tensors' preset {name!r}, which is not spelled out"
    for group in _weight_groups(settings):
        weights = group["weights"]
        kind, bits = str(weights.get("type", "int")).lower(), weights.get("num_bits", 8)
        if (kind, bits) not in _COMPRESSED_TYPES:
            yield f"compressed-tensors' {bits}-bit {kind} weights"
        if not weights.get("symmetric", True):
            yield "compressed-tensors' asymmetric weights"
        # The order "weight" changes only how the codes were chosen.
        if (order := weights.get("actorder")) not in (None, False, "weight", "static"):
            yield f"compressed-tensors' activation order (actorder {order!r})"
        if kind == "int" and (size := max(weights.get("group_size") or 0, 0)) % 32:
            yield f"compressed-tensors' INT4 in groups of {size}, which is no multiple of 32"
        if (format := group.get("format") or settings.get("format")) not in _COMPRESSED_FORMATS:
            yield f"compressed-tensors' format {format!r}"
