"""The base of a generating model that was written for transformers 4.

`generate` used to pass `past_key_values`, `cache_position` and always a mask, and left the
positions to the model. Now it passes `cache`, the number of new tokens and all positions.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from compat._hf.remote_code.configs import Mixin
from compat._registry.symbols import resolve

_CACHE_KEYWORDS = ("cache", "past_key_values", "cache_params")
# Fields of a model's own output class, and the keyword under which `generate` passes each on.
_OLD_CACHE_FIELDS = {"past_key_values": "cache", "cache_params": "cache", "mems": "cache"}
_OLD_CACHE_FIELDS |= {"past_buckets_states": "cache", "state": "state"}
_KEYWORDS_OF_5 = ("next_sequence_length", "is_first_iteration")
_OWN_MASK_BUILDER = "_prepare_4d_causal_attention_mask_with_cache_position"


def cache_keyword(model: Any) -> str:
    """The name under which the model's `forward` takes its cache."""
    takes = _parameters(type(model).forward)
    return next((name for name in _CACHE_KEYWORDS if name in takes), "past_key_values")


@functools.lru_cache(maxsize=64)
def _parameters(function: Callable[..., Any]) -> frozenset[str]:
    return frozenset(inspect.signature(function).parameters)


def _stock(name: str) -> Any:
    return resolve(f"transformers.GenerationMixin.{name}")


def _stock_cache_keyword() -> str:
    takes = _parameters(_stock("prepare_inputs_for_generation"))
    return next(name for name in _CACHE_KEYWORDS if name in takes)


class Generation4(Mixin):
    @classmethod
    def _supports_default_dynamic_cache(cls) -> bool:
        makes_its_own = getattr(cls, "_is_stateful", False) or "lfm2" in cls.__name__.lower()
        return not makes_its_own and super()._supports_default_dynamic_cache()

    def _validate_model_kwargs(self, model_kwargs: dict[str, Any]) -> None:
        others = {name: value for name, value in model_kwargs.items() if name != "cache"}
        super()._validate_model_kwargs(others)

    def _prepare_cache_for_generation(
        self, generation_config: Any, model_kwargs: dict[str, Any], *arguments: Any, **keywords: Any
    ) -> None:
        """transformers 5.0 leaves the default cache to the model."""
        super()._prepare_cache_for_generation(
            generation_config, model_kwargs, *arguments, **keywords
        )
        wants_one = generation_config.use_cache and self._supports_default_dynamic_cache()
        has_one = any(model_kwargs.get(name) is not None for name in _CACHE_KEYWORDS)
        if wants_one and not has_one and not self.config.is_encoder_decoder:
            cache = resolve("transformers.DynamicCache")(config=self.config)
            model_kwargs[_stock_cache_keyword()] = cache

    def _prepare_position_ids_for_generation(self, *arguments: Any) -> Any:
        prepare = super()._prepare_position_ids_for_generation
        return None if prepare.__func__ is _stock(prepare.__name__) else prepare(*arguments)

    def prepare_inputs_for_generation(
        self,
        input_ids: Tensor,
        past_key_values: Any = None,
        attention_mask: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        cache_position: Tensor | None = None,
        **kwargs: Any,
    ) -> dict[str, Any]:
        """Take and return what transformers 4 did, around the method of 5."""
        kwargs |= _given(
            past_key_values=past_key_values,
            attention_mask=attention_mask,
            inputs_embeds=inputs_embeds,
            cache_position=cache_position,
        )
        kwargs = _as_in_4(self, input_ids, kwargs)
        cache, positions = kwargs.pop(cache_keyword(self), None), kwargs.pop("cache_position")
        mask, takes = kwargs.get("attention_mask"), _parameters(type(self).forward)
        needs_positions = "position_ids" in takes and not self.config.is_encoder_decoder
        if needs_positions and mask is not None and kwargs.get("position_ids") is None:
            kwargs["position_ids"] = (mask.long().cumsum(-1) - 1).masked_fill(mask == 0, 1)
        kwargs[_stock_cache_keyword()] = cache
        kwargs["is_first_iteration"] = input_ids.shape[1] == 0 or (
            inputs_embeds is None and bool(positions[0] == 0)
        )
        stock_takes = _parameters(_stock("prepare_inputs_for_generation"))
        if "next_sequence_length" in stock_takes:
            kwargs["next_sequence_length"] = None if cache is None else len(positions)
        if "cache_position" in stock_takes:
            kwargs["cache_position"] = positions
        inputs: dict[str, Any] = super().prepare_inputs_for_generation(input_ids, **kwargs)
        if _stock_cache_keyword() in inputs:
            inputs[cache_keyword(self)] = inputs.pop(_stock_cache_keyword())
        # Code that builds its own masks expects an additive one, also for a static cache.
        build = getattr(self.base_model, _OWN_MASK_BUILDER, None)
        if build and mask is not None and getattr(cache, "is_compileable", False):
            inputs["attention_mask"] = build(
                mask,
                sequence_length=len(positions),
                target_length=cache.get_max_cache_shape(),
                dtype=self.dtype,
                cache_position=positions,
                batch_size=len(mask),
                config=self.config,
                past_key_values=cache,
            )
        return inputs | ({"cache_position": positions} if "cache_position" in takes else {})

    def _update_model_kwargs_for_generation(
        self, outputs: Any, model_kwargs: dict[str, Any], *arguments: Any, **keywords: Any
    ) -> Any:
        if _stock_cache_keyword() == "cache":  # then `generate` looks for no other field
            for field, keyword in _OLD_CACHE_FIELDS.items():
                if field in dict(outputs):
                    model_kwargs[keyword] = outputs[field]
        update = super()._update_model_kwargs_for_generation
        return update(outputs, model_kwargs, *arguments, **keywords)


def with_arguments_of_4(prepare: Callable[..., Any]) -> Callable[..., Any]:
    """Call an override of `prepare_inputs_for_generation` as transformers 4 did."""
    code = inspect.unwrap(prepare).__code__
    if any(name in (*code.co_varnames, *code.co_consts) for name in _KEYWORDS_OF_5):
        return prepare

    @functools.wraps(prepare)
    def prepare_inputs(self: Any, input_ids: Tensor, *arguments: Any, **kwargs: Any) -> Any:
        if arguments:  # only a subclass passes them by position
            return prepare(self, input_ids, *arguments, **kwargs)
        return prepare(self, input_ids, **_as_in_4(self, input_ids, kwargs))

    return prepare_inputs


def _as_in_4(model: Any, input_ids: Tensor, kwargs: dict[str, Any]) -> dict[str, Any]:
    """The keywords of transformers 4, from those of either release."""
    kwargs = dict(kwargs)
    caches = [kwargs.pop(name, None) for name in _CACHE_KEYWORDS]
    cache = next((cache for cache in caches if cache is not None), None)
    if "next_sequence_length" in kwargs:  # beside it, one release passes all positions so far
        kwargs.pop("cache_position", None)
    new_tokens = kwargs.pop("next_sequence_length", None)
    kwargs.pop("is_first_iteration", None)
    if kwargs.get("cache_position") is None:
        embeds = kwargs.get("inputs_embeds")
        given = input_ids.shape[1] + (0 if embeds is None else embeds.shape[1])
        count = new_tokens or given
        # Some models keep their state elsewhere, and some prompts hold only the new tokens.
        cached = int(getattr(cache, "get_seq_length", lambda: 0)())
        start = max(cached, given - count)
        end = start + count
        kwargs["cache_position"] = torch.arange(start, end, device=input_ids.device)
        # `generate` drops a mask without padding.
        takes_mask = "attention_mask" in _parameters(type(model).forward)
        is_missing = kwargs.get("attention_mask") is None and not model.config.is_encoder_decoder
        if takes_mask and is_missing:
            kwargs["attention_mask"] = input_ids.new_ones(len(input_ids), end)
    if kwargs.get("position_ids") is None:
        kwargs.pop("position_ids", None)
    return kwargs | _given(**{cache_keyword(model): cache})


def _given(**keywords: Any) -> dict[str, Any]:
    return {name: value for name, value in keywords.items() if value is not None}
