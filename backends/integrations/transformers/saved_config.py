"""The config files that `save_pretrained` writes for a model in its source's layout."""

import copy
import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from compat._checkpoint.io.quantization_config import CONFIG, KEY, MODELOPT_CONFIG, Configs
from compat._checkpoint.source_layout import Contents

_QUANTIZATION_FIELDS = (KEY, "expert_dtype")  # DeepSeek V4 has the second beside the first
_DTYPE_FIELDS = ("dtype", "torch_dtype")
# Fields of a config that Trainer sets, and that no other field restates under an older name.
_PLAIN_FIELDS = ("use_cache", "bos_token_id", "eos_token_id", "pad_token_id", "architectures")


def config_files(model: Any, source: Configs, contents: Contents) -> dict[str, Any]:
    """The JSON documents by file name, and None for a file that must not be there."""
    source = source.leaving_plain(contents.new_layers)
    modelopt = (contents.is_quantized and source.modelopt) or None
    return {CONFIG: _config(model, source.model, contents), MODELOPT_CONFIG: modelopt}


def _config(model: Any, original: Mapping[str, Any], contents: Contents) -> dict[str, Any]:
    config = _in_source_spelling(model, original)
    config.pop("transformers_weights", None)  # it names the source's file
    text, original_text = config.get("text_config"), original.get("text_config") or {}
    # A text model that was loaded from a multimodal checkpoint has what that nests.
    parts = (
        [(config, original), (text, original_text)]
        if text
        else [(config, {**original_text, **original})]
    )
    is_as_stored = contents.is_quantized and contents.keeps_dtypes
    for part, theirs in parts:
        for name in (*_QUANTIZATION_FIELDS, *_DTYPE_FIELDS):
            part.pop(name, None)
            if name in theirs and (
                is_as_stored if name in _DTYPE_FIELDS else contents.is_quantized
            ):
                part[name] = theirs[name]
        for name in () if is_as_stored else (theirs.keys() & _DTYPE_FIELDS or ["dtype"]):
            part[name] = str(model.dtype).removeprefix("torch.")
    return config


def _in_source_spelling(model: Any, original: Mapping[str, Any]) -> dict[str, Any]:
    """The source's config.json with what has changed, since its readers may know no newer names."""
    config = _serialized(model.config)
    config["architectures"] = [type(model).__name__.removeprefix("FSDP")]
    if original.get("model_type") != config["model_type"]:
        return config
    # It may be valid only with what the call overrode, and its validators raise anything.
    with suppress(Exception):
        fields = json.loads(json.dumps(original), object_hook=_decode_float)
        before = _serialized(type(model.config).from_dict(fields))
        changed = {
            key: config.get(key) for key in before | config if before.get(key) != config.get(key)
        }
        if changed.keys() <= {*original, *_PLAIN_FIELDS}:
            return copy.deepcopy(dict(original)) | changed
    return config


def _decode_float(value: dict[str, Any]) -> Any:
    """transformers writes infinity as `{"__float__": "Infinity"}`."""
    return float(value["__float__"]) if value.keys() == {"__float__"} else value


def _serialized(config: Any) -> dict[str, Any]:
    """As transformers writes it, less the fields that depend on how the weights are saved."""
    document: dict[str, Any] = json.loads(config.to_json_string())
    for part in (document, *(value for value in document.values() if isinstance(value, dict))):
        for name in (*_QUANTIZATION_FIELDS, *_DTYPE_FIELDS):
            part.pop(name, None)
    return document
