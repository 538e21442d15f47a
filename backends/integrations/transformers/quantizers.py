"""`install_quantizers`: which calls of `from_pretrained` get our quantizer, and the patches for it.

transformers picks a quantizer by the checkpoint's method alone, and has none for a plain
checkpoint. So its registry cannot serve, and the function that picks is replaced.
"""

import sys
import warnings
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from contextvars import ContextVar
from functools import cache, wraps
from typing import Any, NamedTuple

from compat._backends.expert_modules import NAME
from compat._backends.integrations.transformers.loading import Loader, NotOurs, Options
from compat._checkpoint.io.quantization_config import KEY, METHODS, MODELOPT_CONFIG, Configs
from compat._quant.formats import weight_format
from compat._registry.expert_families import REGISTRY_MODULE
from compat._registry.symbols import resolve
from compat._utils.errors import Unavailable
from compat._utils.handle import Handle, set_attribute

_MODELING = "transformers.modeling_utils"
_NEEDED = (
    f"{REGISTRY_MODULE}.ALL_EXPERTS_FUNCTIONS",
    f"{_MODELING}.PreTrainedModel._finalize_model_loading",
)
_HUB_OPTIONS = ("cache_dir", "local_files_only", "proxies", "revision", "subfolder", "token")
# Given a model by name, TRL asks to dequantize it, which the user did not.
_TRL, _TRL_CONFIGS, _BY_TRL = "trl.trainer.utils", ("Mxfp4Config", "FineGrainedFP8Config"), "trl"


class _Call(NamedTuple):
    """A call of `from_pretrained`."""

    name: Any
    kwargs: Mapping[str, Any]
    options: Options


_call: ContextVar[_Call | None] = ContextVar("call", default=None)
_installed: list[Options] = []  # the latest counts
_patches = ExitStack()


def install_quantizers(*, quantize: str | None = None, fp8_dgrad: bool = False) -> Handle:
    """Make `from_pretrained` keep a published checkpoint's experts packed, and ready for LoRA.

    `quantize` names a format to which plain experts are quantized while they load. `fp8_dgrad` is
    as in `quantize`. Models stay as they were loaded when the handle is undone.
    """
    options = Options(None if quantize is None else weight_format(quantize, fp8_dgrad), fp8_dgrad)
    resolve(_MODELING)
    if absent := [name for name in _NEEDED if resolve(name, None) is None]:
        raise Unavailable(
            f"install_quantizers needs {absent[0]}, which transformers "
            f"{resolve('transformers.__version__')} lacks. Upgrade transformers.",
            name="transformers",
        )
    if not _installed:
        _patch()
    _installed.append(options)

    def undo() -> None:
        _installed[:] = [other for other in _installed if other is not options]
        if not _installed:
            _patches.close()

    return Handle(undo)


def _patch() -> None:
    modeling = resolve(_MODELING)
    base = modeling.PreTrainedModel
    patches = [
        (base, "from_pretrained", _from_pretrained),
        (modeling, "maybe_load_adapters", _follow_adapter),
        (modeling, "get_hf_quantizer", _get_hf_quantizer),
        (base, "_load_pretrained_model", _load_pretrained_model),
        *((resolve(f"transformers.{name}"), "__init__", _mark_trl) for name in _TRL_CONFIGS),
    ]
    for owner, name, replacement in patches:
        _patches.callback(set_attribute(owner, name, _around(vars(owner)[name], replacement)))


def _around(original: Any, replacement: Callable[..., Any]) -> Any:
    """A function or method like `original`, which calls `replacement` with that first."""
    if isinstance(original, classmethod | staticmethod):
        return type(original)(_around(original.__func__, replacement))
    return wraps(original)(lambda *args, **kwargs: replacement(original, *args, **kwargs))


def _mark_trl(original: Any, config: Any, /, *args: Any, **kwargs: Any) -> None:
    original(config, *args, **kwargs)
    if sys._getframe(2).f_globals.get("__name__") == _TRL and kwargs == {"dequantize": True}:
        config.dequantize = _BY_TRL  # still true, if the model is left to transformers


def _from_pretrained(original: Any, cls: type, /, *args: Any, **kwargs: Any) -> Any:
    """Only the built model shows whether it has experts. One that has none is loaded anew."""
    name = args[0] if args else kwargs.get("pretrained_model_name_or_path")
    outer = _call.set(_Call(name, kwargs, _installed[-1]) if _installed else None)
    try:
        try:
            return original(cls, *args, **kwargs)
        except NotOurs as why:
            if str(why):
                _warn_left(name, str(why))
        _call.set(None)
        return original(cls, *args, **kwargs)
    finally:
        _call.reset(outer)


def _follow_adapter(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Given an adapter's name, the call goes on with that of its base model."""
    found = original(*args, **kwargs)
    if call := _call.get():
        _call.set(call._replace(name=found[1]))
    return found


def _get_hf_quantizer(
    original: Any, config: Any, asked: Any, device_map: Any, /, *args: Any, **kwargs: Any
) -> Any:
    call = _call.get()
    if call is None or (loader := _loader_for(call, config, asked)) is None:
        return original(config, asked, device_map, *args, **kwargs)
    for part in (config, config.get_text_config(decoder=True)):
        vars(part).pop(KEY, None)
    return loader, config, device_map


def _loader_for(call: _Call, config: Any, asked: Any) -> Loader | None:
    parts = (config, config.get_text_config(decoder=True))
    found: Any = next(filter(None, (getattr(p, KEY, None) for p in parts)), {})
    settings = Configs({KEY: found if isinstance(found, dict) else found.to_dict()}).quantization
    method = settings.get("quant_method")
    known = resolve("transformers.quantizers.auto.AUTO_QUANTIZATION_CONFIG_MAPPING")
    is_asked = asked is not None and getattr(asked, "dequantize", None) != _BY_TRL
    if is_asked or settings.get("dequantize") or call.kwargs.get("gguf_file"):
        why = "the call says how to load it"
    elif method not in METHODS and (method in known or "load_in_8bit" in settings):
        why = "another library has quantized it"
    else:
        if method in (None, "modelopt") and _has_modelopt_file(call):
            method = "modelopt"
        if not (method or call.options.format):
            return None
        ignores_sizes = call.kwargs.get("ignore_mismatched_sizes", False)
        return _quantizer_class()(call.options, method, config, ignores_sizes)
    if call.options.format:
        _warn_left(call.name, why)
    return None


def _has_modelopt_file(call: _Call) -> bool:
    """Its older checkpoints have nothing in config.json. This downloads it, for saving too."""
    options = {name: call.kwargs[name] for name in _HUB_OPTIONS if name in call.kwargs}
    with suppress(OSError, ValueError):
        find = resolve("transformers.utils.cached_file")
        return bool(call.name and find(call.name, MODELOPT_CONFIG, **options))
    return False


@cache
def _quantizer_class() -> type[Loader]:
    return type(NAME, (Loader, resolve("transformers.quantizers.base.HfQuantizer")), {})


def _load_pretrained_model(
    original: Any,
    model: Any,
    state_dict: Any,
    checkpoint_files: Any,
    load_config: Any,
    **kwargs: Any,
) -> Any:
    loader = load_config.hf_quantizer
    if isinstance(loader, Loader) and not loader.is_done:  # an adapter loads through here too
        return loader.load(model, load_config, original)
    return original(model, state_dict, checkpoint_files, load_config, **kwargs)


def _warn_left(name: Any, why: str) -> None:
    warnings.warn(
        f"install_quantizers leaves {name!s} to transformers, since {why}. To silence this, load "
        "it while no such handle holds.",
        stacklevel=1,
    )
