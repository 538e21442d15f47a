"""Reads from a decoder's source which masks it builds, since a config alone does not tell.

Llama ignores a `sliding_window` in its config and Mistral obeys it; Moshi has done both. The source
file is read, not the live methods, because frameworks replace those with their own.
"""

import ast
import functools
import importlib
import inspect
import sys
from collections.abc import Iterable
from importlib.util import find_spec
from typing import NamedTuple

from compat._hf.decoder import Decoder
from compat._registry.symbols import resolve

_STOCK = "transformers.models."
_CAUSAL = {
    "create_causal_mask",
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
    names: frozenset[str]
    is_stock: bool  # transformers' own code, whose every way to build a causal mask is known

    @property
    def builds_full(self) -> bool:
        return bool(self.names & _CAUSAL)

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
        sliding = "create_sliding_window_causal_mask" in self.names
        return self.builds_full or sliding or self.builds_chunked or self.builds_counts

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
    bases = {base for each in classes for base in each.__mro__ if _is_model_code(base)}
    names = (_names_by_class(base.__module__).get(base.__name__, ()) for base in bases)
    is_stock = bool(bases) and all(base.__module__.startswith(_STOCK) for base in bases)
    return Evidence(frozenset().union(*names), is_stock)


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
        models += [each for each in beside if getattr(each, "config_class", None) is config_class]
    return tuple(models)


def _is_model_code(base: type) -> bool:
    package = base.__module__.partition(".")[0]
    return package not in ("builtins", "torch", "transformers") or base.__module__.startswith(
        _STOCK
    )


@functools.cache
def _names_by_class(module: str) -> dict[str, set[str]]:
    """The names that each class uses in `forward` and in its methods for masks."""
    try:
        tree = ast.parse(inspect.getsource(sys.modules[module]))
    except (KeyError, OSError, SyntaxError, TypeError):  # typed in, or shipped without source
        return {}
    return {
        each.name: {
            name
            for method in each.body
            if isinstance(method, ast.FunctionDef)
            and (method.name == "forward" or "mask" in method.name)
            for name in _names(method)
        }
        for each in ast.walk(tree)
        if isinstance(each, ast.ClassDef)
    }


def _names(method: ast.AST) -> Iterable[str]:
    for node in ast.walk(method):
        if isinstance(node, ast.Name):
            yield node.id
        elif isinstance(node, ast.Attribute):
            yield node.attr
        elif isinstance(node, ast.keyword) and node.arg:
            yield node.arg
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):  # as for getattr
            yield node.value
