"""The base of a model that was written for transformers 4: how it is loaded, tied and masked."""

import functools
import inspect
import re
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from compat._hf.remote_code.configs import Config4, Mixin
from compat._hf.remote_code.generation import cache_keyword
from compat._hf.skeleton import parameters_on_meta
from compat._hf.tied_weights import fix_tied_weights
from compat._registry.symbols import resolve
from compat._utils.errors import InvalidValue, Unsupported

_BUILT_ON_META = "_compat_built_on_meta"
# transformers 4 applied `_checkpoint_conversion_mapping` only to classes with such a name.
_RENAMED_ON_LOAD = (
    "aria|ayavision|colpali|emu3|fuyu|gemma3|gotocr2|internvl|llava|mistral3|mllama|paligemma|"
    "qwen2vl|qwen2_5_vl|shieldgemma2"
)


def is_stock(cls: type) -> bool:
    return cls.__module__.startswith("transformers.")


class Model4(Mixin):
    _tied_weights_keys: Any

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        # `**kwargs` would swallow it, and the model would run without its past.
        if (cache := keywords.pop("cache", None)) is not None:
            keywords[cache_keyword(self)] = cache
        return super().__call__(*arguments, **keywords)

    @classmethod
    def from_pretrained(cls, *arguments: Any, **keywords: Any) -> Any:
        _require_unconverted(cls)
        names = " ".join(base.__name__.lower() for base in cls.__mro__)
        if keywords.get("key_mapping") is None and re.search(_RENAMED_ON_LOAD, names):
            keywords["key_mapping"] = getattr(cls, "_checkpoint_conversion_mapping", None) or None
        return super().from_pretrained(*arguments, **keywords)

    # Loading. transformers 5 builds all tensors on the meta device, and has `_init_weights` fill
    # the buffers. Old code computes them in its constructors only.

    @classmethod
    def get_init_context(cls, *arguments: Any, **keywords: Any) -> list[Any]:
        contexts = super().get_init_context(*arguments, **keywords)
        others = [context for context in contexts if not isinstance(context, torch.device)]
        if len(others) == len(contexts):  # DeepSpeed builds it
            return others
        without_init = resolve("transformers.modeling_utils.no_init_weights")()
        return [*others, without_init, parameters_on_meta()]

    def _move_missing_keys_from_meta_to_device(self, *arguments: Any, **keywords: Any) -> None:
        computed = [
            (module, name, buffer)
            for module in self.modules()
            for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False)
            if not buffer.is_meta
        ]
        super()._move_missing_keys_from_meta_to_device(*arguments, **keywords)
        for module, name, buffer in computed:
            if (empty := getattr(module, name)) is not buffer:
                kept = buffer.to(empty.device)
                # Otherwise `_init_weights` runs, and overwrites the module's loaded weights.
                kept._is_hf_initialized = not is_stock(type(module))
                setattr(module, name, kept)

    def _initialize_weights(self, module: nn.Module, *_: Any, **__: Any) -> None:
        # 5 skips a module of custom code if it has no tensors of its own, so a new model would
        # miss what its `_init_weights` does to a whole block.
        tensors = (*module.parameters(recurse=False), *module.buffers(recurse=False))
        loaded = (getattr(tensor, "_is_hf_initialized", False) for tensor in tensors)
        has_loaded = (getattr(p, "_is_hf_initialized", False) for p in module.parameters())
        if all(loaded) if tensors else any(has_loaded):
            module._is_hf_initialized = True  # type: ignore[assignment]
            return
        if vars(module).pop(_BUILT_ON_META, False):
            warnings.warn(
                f"{type(module).__name__} computes its buffers in its constructor, which ran on "
                "the meta device, so they hold no values unless `_init_weights` fills them. Load "
                f"{type(self).__name__} with its own `from_pretrained`, or build it on a device.",
                RuntimeWarning,
                stacklevel=2,
            )
        super()._initialize_weights(module)

    def _init_weights(self, module: nn.Module) -> None:
        # 5 would compute an old rotary embedding again, with a method that it lacks.
        if is_stock(type(module)) or not hasattr(module, "original_inv_freq"):
            super()._init_weights(module)

    def post_init(self) -> None:
        for module in self.modules():
            if not is_stock(type(module)) and any(b.is_meta for b in module.buffers(recurse=False)):
                vars(module)[_BUILT_ON_META] = True
            # LongRoPE now writes into `inv_freq`, which would change the original too.
            original = getattr(module, "original_inv_freq", None)
            if original is not None and original is getattr(module, "inv_freq", None):
                module.original_inv_freq = module.inv_freq.clone()
        super().post_init()

    # Tied weights. transformers 4 tied the head to the embedding whether or not it was listed.

    @functools.cached_property
    def all_tied_weights_keys(self) -> Any:
        """For code that never calls `post_init`, which sets this."""
        return self.get_expanded_tied_weights_keys(all_submodels=True)

    def get_expanded_tied_weights_keys(self, all_submodels: bool = False) -> Any:
        if not isinstance(self._tied_weights_keys, dict):
            head = self.get_output_embeddings()
            heads = [f"{name}.weight" for name, module in self.named_modules() if module is head]
            self._tied_weights_keys = [*(self._tied_weights_keys or ()), *heads]
            fix_tied_weights(self)
        if all_submodels or isinstance(type(self)._tied_weights_keys, dict):
            return super().get_expanded_tied_weights_keys(all_submodels)
        is_tied = getattr(self.config.get_text_config(decoder=True), "tie_word_embeddings", False)
        get = self.get_parameter  # what a constructor has shared stays so either way
        pairs = self._tied_weights_keys.items()
        return {name: source for name, source in pairs if is_tied or get(name) is get(source)}

    def tie_weights(self, missing_keys: set[str] | None = None, **keywords: Any) -> None:
        # 4 dropped a stored head that differs from the embedding. If 5 saved it, it was in use.
        tied = {} if missing_keys is None else dict(self.all_tied_weights_keys)
        if missing_keys is not None and (self.config.transformers_version or "4").startswith("4"):
            missing_keys.update([name for name in tied if tied[name] not in missing_keys])
        super().tie_weights(missing_keys, **keywords)
        if tied and not self.all_tied_weights_keys:  # so that tying again keeps it too
            self.config.get_text_config(decoder=True).tie_word_embeddings = False
        for module in self.modules():
            if hasattr(module, "_tie_weights"):
                module._tie_weights()

    # Methods that transformers 5 has removed.

    def get_head_mask(
        self, head_mask: Tensor | None, num_hidden_layers: int, is_attention_chunked: bool = False
    ) -> Tensor | list[None]:
        """One factor for each layer and head, as `[layers, 1, heads, 1, 1]`."""
        if head_mask is None:
            return [None] * num_hidden_layers
        if head_mask.ndim == 1:
            head_mask = head_mask.expand(num_hidden_layers, -1)
        if head_mask.ndim == 2:
            head_mask = head_mask[:, None, :, None, None]
        if head_mask.ndim != 5:
            raise InvalidValue(f"head_mask needs 1, 2 or 5 dimensions; got {head_mask.ndim}.")
        return (head_mask[..., None] if is_attention_chunked else head_mask).to(self.dtype)

    def invert_attention_mask(self, encoder_attention_mask: Tensor) -> Tensor:
        return _additive(encoder_attention_mask, self.dtype)

    def get_extended_attention_mask(
        self,
        attention_mask: Tensor,
        input_shape: tuple[int, ...],
        device: torch.device | None = None,
        dtype: torch.dtype | None = None,
    ) -> Tensor:
        if attention_mask.ndim == 2 and getattr(self.config, "is_decoder", False):
            queries, keys = input_shape[1], attention_mask.shape[1]
            causal = attention_mask.new_ones(queries, keys).tril(keys - queries)
            attention_mask = causal * attention_mask[:, None]
        return _additive(attention_mask, dtype or self.dtype)


def _require_unconverted(cls: Any) -> None:
    """Early releases of 5 rearrange a checkpoint for the stock model that has the same type."""
    conversions = resolve("transformers.conversion_mapping")
    if hasattr(conversions, "USER_REGISTERED_MAPPINGS") or not cls.config_class:
        return
    model_type = cls.config_class.model_type
    if issubclass(cls.config_class, Config4) and conversions.get_checkpoint_conversion_mapping(
        model_type
    ):
        raise Unsupported(
            f"This transformers would rename the weights of {cls.__name__} for its own "
            f"{model_type!r}. Upgrade it to 5.13 or later, or load without `trust_remote_code`."
        )


def _additive(mask: Tensor, dtype: torch.dtype) -> Tensor:
    """Turn `[B,K]` or `[B,Q,K]` of ones and zeros into a 4-D term for the attention scores."""
    if mask.ndim not in (2, 3):
        raise InvalidValue(f"An attention mask needs 2 or 3 dimensions; got {tuple(mask.shape)}.")
    mask = mask[:, None, None] if mask.ndim == 2 else mask[:, None]
    return (1.0 - mask.to(dtype)) * torch.finfo(dtype).min


def with_missing_keys(tie_weights: Callable[..., None]) -> Callable[..., None]:
    """Let an override of `tie_weights` that takes no arguments take those of transformers 5."""
    if len(inspect.signature(tie_weights, follow_wrapped=False).parameters) > 1:
        return tie_weights

    @functools.wraps(tie_weights)
    def tie(self: Any, missing_keys: set[str] | None = None, **_: Any) -> None:
        tie_weights(self)
        if missing_keys:
            parameters = dict(self.named_parameters(remove_duplicate=False))
            loaded = {value for name, value in parameters.items() if name not in missing_keys}
            missing_keys -= {name for name, value in parameters.items() if value in loaded}

    return tie
