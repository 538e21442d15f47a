"""Reads from a decoder's code which masks it builds, since a config alone does not tell.

Llama ignores a `sliding_window` in its config and Mistral obeys it; Moshi has done both. Bytecode
is read, so an install needs no source files. It is the module's where possible, not that of the
live methods, because frameworks replace those with their own.
"""

import functools
import importlib
import inspect
import sys
from collections.abc import Iterator
from contextlib import suppress
from importlib.util import find_spec
from types import CodeType
from typing import Any, NamedTuple

from compat._environment import bytecode
from compat._hf.decoder import Decoder
from compat._registry.symbols import resolve
from compat._utils.errors import Unsupported

_STOCK = "transformers.models."
_BUILDERS = {
    "create_causal_mask",
    "create_sliding_window_causal_mask",
    "create_chunked_causal_mask",
    "create_compression_mask",
    "_update_causal_mask",
    "_prepare_4d_causal_attention_mask",
    "_prepare_decoder_attention_mask",
}
_SLIDING = {"create_sliding_window_causal_mask", "sliding_window"}
_SELECTORS = {
    "layer_types",
    "layers_block_type",
    "attention_type",
    "layer_type",
    "block_type",
    "is_attention_layer",
    "JambaMambaDecoderLayer",
}


class Evidence(NamedTuple):
    """The names that a decoder's `forward` and mask methods use, and what they imply."""

    names: frozenset[str]
    is_stock: bool  # transformers' own code, whose every way to build a causal mask is known

    @property
    def builds_sliding(self) -> bool:
        return bool(self.names & _SLIDING)

    @property
    def builds_chunked(self) -> bool:
        return "create_chunked_causal_mask" in self.names

    @property
    def builds_counts(self) -> bool:
        return "create_compression_mask" in self.names

    @property
    def builds_any(self) -> bool:
        return bool(self.names & _BUILDERS)

    @property
    def tells_layers_apart(self) -> bool:
        return bool(self.names & _SELECTORS)


def evidence_for(decoder: Decoder) -> Evidence:
    classes: tuple[type, ...] = tuple(map(type, decoder.owners))
    return _evidence_of(classes)


def evidence_for_config(config: object) -> Evidence:
    return _evidence_of(_classes_built_from(type(config)))


@functools.cache
def _evidence_of(classes: tuple[type, ...]) -> Evidence:
    bases = {base for cls in classes for base in cls.__mro__ if _is_model_code(base)}
    methods = (method for base in bases for method in _mask_methods(base))
    is_stock = bool(bases) and all(base.__module__.startswith(_STOCK) for base in bases)
    return Evidence(frozenset().union(*map(bytecode.names_used, methods)), is_stock)


def _classes_built_from(config_class: type) -> tuple[type, ...]:
    """transformers' own model classes for a config. Custom code is not imported for it."""
    home = config_class.__module__
    if not home.startswith(_STOCK):
        return ()
    # Some families borrow another's model, and a text config inside a larger one may have no entry.
    mapped = resolve("transformers.MODEL_MAPPING").get(config_class, None)
    models = [mapped] if isinstance(mapped, type) else []
    if find_spec(modeling := home.replace(".configuration_", ".modeling_")):
        beside = vars(importlib.import_module(modeling)).values()
        models += [
            model for model in beside if getattr(model, "config_class", None) is config_class
        ]
    return tuple(models)


def _is_model_code(base: type) -> bool:
    is_library = base.__module__.partition(".")[0] in ("compat", "torch", "transformers")
    return base.__module__.startswith(_STOCK) or not (is_library or base is object)


def _may_build_masks(method: str) -> bool:
    return method == "forward" or "mask" in method


def _mask_methods(cls: type) -> Iterator[CodeType]:
    """The code of the class's own `forward`, and of its methods for masks."""
    if body := _class_bodies(cls.__module__).get(cls.__name__):
        yield from (code for code in bytecode.children(body) if _may_build_masks(code.co_name))
        return
    for name, method in vars(cls).items():  # typed in, made by `exec`, or its files are gone
        if not _may_build_masks(name):
            continue
        if code := _live_code(cls, name, method):
            yield code
        elif name == "forward":
            raise Unsupported(
                f"Cannot tell which masks {cls.__name__} builds: its `forward` is compiled or has "
                f"been replaced, and the module {cls.__module__!r} has no code to read. Install "
                "it with its .py or .pyc files, or ask before `forward` is replaced."
            )


@functools.cache
def _class_bodies(name: str) -> dict[str, CodeType]:
    """By name, the classes that a loaded module defines. Empty if its code cannot be had."""
    module: Any = sys.modules.get(name)
    code = bytecode.module_code(getattr(module, "__spec__", None))
    with suppress(OSError, SyntaxError, TypeError):  # a script has source and no loader to ask
        code = code or compile(inspect.getsource(module), name, "exec")
    parts = bytecode.walk(code) if code else ()
    return {part.co_name: part for part in parts if not bytecode.is_function(part)}


def _live_code(cls: type, name: str, method: Any) -> CodeType | None:
    """The method's code under any decorators. None for compiled code or a replacement."""
    candidates = [inspect.unwrap(getattr(method, "fget", method))]
    for function in filter(inspect.isfunction, candidates):  # the list grows
        # For transformers' own classes, only their own code shows what they build.
        is_foreign = cls.__module__.startswith(_STOCK) and function.__module__ != cls.__module__
        if function.__code__.co_name == name and not is_foreign:
            return function.__code__
        with suppress(ValueError):  # an empty cell
            # A decorator without `functools.wraps` keeps the method in its closure.
            inner = (inspect.unwrap(cell.cell_contents) for cell in function.__closure__ or ())
            candidates += [f for f in inner if inspect.isfunction(f) and f not in candidates]
    return None
