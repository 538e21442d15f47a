"""Functions that code written for transformers 4 calls, and that 5 has changed or removed."""

import functools
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from compat._registry.symbols import resolve
from compat._utils.errors import Unsupported
from compat._utils.handle import set_attribute

_MASK_BUILDERS = (
    "create_causal_mask",
    "create_sliding_window_causal_mask",
    "create_chunked_causal_mask",
    "create_masks_for_generate",
)
_MASK_PARAMETERS_OF_4 = (
    *("config", "input_embeds", "attention_mask", "cache_position", "past_key_values"),
    *("position_ids", "or_mask_function", "and_mask_function"),
)


def restore_functions(changes: ExitStack) -> None:
    _restore_default_rope(changes)
    masking = resolve("transformers.masking_utils")
    for name in _MASK_BUILDERS:
        build = getattr(masking, name)
        if "input_embeds" not in inspect.signature(build).parameters:
            _replace(masking, name, _with_mask_arguments_of_4(build), changes)
    if resolve("transformers.utils.output_capturing.capture_outputs", None):
        _replace(
            resolve("transformers.utils.generic"), "check_model_inputs", _check_inputs, changes
        )
    cache = resolve("transformers.DynamicCache")
    for owner, name, method in (
        (cache, "from_legacy_cache", classmethod(_from_legacy_cache)),
        (cache, "to_legacy_cache", _to_legacy_cache),
        (cache, "__getitem__", _keys_and_values),
        (resolve("transformers.Cache"), "get_max_cache_shape", _max_cache_shape),
    ):
        if not hasattr(owner, name):
            changes.callback(set_attribute(owner, name, method))


def _replace(module: Any, name: str, replacement: Any, changes: ExitStack) -> None:
    """Set a module's function. Undoing also reaches the stock modules that have imported it."""
    original = vars(module).get(name)

    def restore_importers() -> None:
        for path, importer in list(sys.modules.items()):
            if path.startswith("transformers.") and vars(importer).get(name) is replacement:
                setattr(importer, name, original)

    changes.callback(restore_importers)
    changes.callback(set_attribute(module, name, replacement))


def default_rope(
    config: Any, device: Any = None, seq_len: int | None = None, layer_type: str | None = None
) -> tuple[Tensor, float]:
    """The inverse frequencies of unscaled RoPE, and its attention factor."""
    parameters = getattr(config, "rope_parameters", None) or {}
    parameters = parameters[layer_type] if layer_type else parameters
    theta = getattr(config, "rope_theta", None) or parameters["rope_theta"]
    fraction = getattr(config, "partial_rotary_factor", None)
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    dim = int(head_dim * (fraction or parameters.get("partial_rotary_factor", 1.0)))
    exponents = torch.arange(0, dim, 2, device=device).float() / dim
    return 1.0 / theta**exponents, 1.0


def _restore_default_rope(changes: ExitStack) -> None:
    functions = resolve("transformers.modeling_rope_utils.ROPE_INIT_FUNCTIONS")
    if "default" in functions:
        return
    # The stock `_init_weights` prefers this entry to a model's own default, so it must not see it.
    modeling = resolve("transformers.modeling_utils")
    changes.callback(set_attribute(modeling, "ROPE_INIT_FUNCTIONS", _WithoutDefault(functions)))
    functions["default"] = default_rope
    changes.callback(functions.pop, "default", None)


class _WithoutDefault(Mapping[str, Any]):
    def __init__(self, functions: dict[str, Any]) -> None:
        self._functions = functions

    def __getitem__(self, name: str) -> Any:
        return self._functions[name]

    def __iter__(self) -> Iterator[str]:
        return (name for name in self._functions if name != "default")

    def __len__(self) -> int:
        return sum(1 for _ in self)


def _with_mask_arguments_of_4(build: Callable[..., Any]) -> Callable[..., Any]:
    takes = inspect.signature(build).parameters
    cache_keyword = "cache" if "cache" in takes else "past_key_values"

    @functools.wraps(build)
    def build_mask(*arguments: Any, **keywords: Any) -> Any:
        by_position = len(arguments) > 3 and isinstance(arguments[3], Tensor)
        if not (by_position or "input_embeds" in keywords or "cache_position" in keywords):
            return build(*arguments, **keywords)
        keywords |= zip(_MASK_PARAMETERS_OF_4, arguments, strict=False)
        if "input_embeds" in keywords:
            keywords["inputs_embeds"] = keywords.pop("input_embeds")
        cache = keywords.pop("past_key_values", keywords.get("cache"))
        if (
            "cache_position" not in takes
            and (at := keywords.pop("cache_position", None)) is not None
        ):
            _require_next_positions(at, cache)
            if cache is not None and _is_old_cache(type(cache)):
                cache = _SizesOfOldCache(cache, at)
        return build(**keywords | {cache_keyword: cache})

    return build_mask


def _require_next_positions(positions: Tensor, cache: Any) -> None:
    if torch.compiler.is_compiling() or positions.is_meta:
        return
    start = 0 if cache is None else int(cache.get_seq_length())
    if positions.tolist() != list(range(start, start + len(positions))):
        raise Unsupported(
            f"transformers 5 puts new tokens right after the {start} cached ones, and cannot "
            f"follow cache_position={positions}. Leave it out, and pass `position_ids` instead."
        )


def _is_old_cache(cache_class: Any) -> bool:
    code = getattr(getattr(cache_class, "get_mask_sizes", None), "__code__", None)
    return code is not None and "cache_position" in code.co_varnames[: code.co_argcount]


class _SizesOfOldCache:
    """Answers the mask builders for a cache class of the model's own."""

    def __init__(self, cache: Any, positions: Tensor) -> None:
        self._cache, self._positions = cache, positions
        self.is_compileable = getattr(cache, "is_compileable", False)

    def get_seq_length(self, *_: Any, **__: Any) -> Any:
        return self._cache.get_seq_length()

    get_query_offset = get_seq_length

    def get_mask_sizes(self, _: int, layer_idx: int) -> Any:
        return self._cache.get_mask_sizes(self._positions, layer_idx)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._cache, name)


def _check_inputs(func: Any = None, *, tie_last_hidden_states: bool = True) -> Any:
    """`check_model_inputs`, whose shim in transformers 5 records no outputs, not even routers'."""
    if func is None:
        return functools.partial(_check_inputs, tie_last_hidden_states=tie_last_hidden_states)
    capture = resolve("transformers.utils.output_capturing.capture_outputs")

    @functools.wraps(func)
    def forward(self: Any, *arguments: Any, return_dict: bool | None = None, **kwargs: Any) -> Any:
        returned: dict[str, Any] = {}

        def run(*arguments: Any, **kwargs: Any) -> Any:
            outputs = func(*arguments, **kwargs)
            returned.update(outputs if isinstance(outputs, dict) else {})
            return outputs

        record = capture(run, tie_last_hidden_states=tie_last_hidden_states)
        outputs = record(self, *arguments, **kwargs, return_dict=True)
        for name, value in returned.items():  # 5 replaces them even where it recorded nothing
            if isinstance(value, tuple) and len(outputs[name]) < len(value):
                outputs[name] = value
        is_dict = self.config.return_dict if return_dict is None else return_dict
        return outputs.to_tuple() if is_dict is False else outputs

    return resolve("transformers.utils.generic.merge_with_config_defaults")(forward)


def _from_legacy_cache(cls: Any, past_key_values: Any) -> Any:
    cache = cls()
    for layer_idx, (keys, values) in enumerate(past_key_values or ()):
        cache.update(keys, values, layer_idx)
    return cache


def _to_legacy_cache(cache: Any) -> tuple[tuple[Tensor, Tensor], ...]:
    return tuple((layer.keys, layer.values) for layer in cache.layers)


def _keys_and_values(cache: Any, layer_idx: int) -> tuple[Tensor, Tensor]:
    return cache.layers[layer_idx].keys, cache.layers[layer_idx].values


def _max_cache_shape(cache: Any, layer_idx: int = 0) -> Any:
    return cache.get_max_length(layer_idx)


# Removed functions that are exact again, by the catalog's key.
REBUILT = {
    "transformers.modeling_rope_utils:_compute_default_rope_parameters": default_rope,
    "transformers.pytorch_utils:isin_mps_friendly": torch.isin,
}
