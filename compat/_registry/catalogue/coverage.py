"""What the catalogue leaves out, to stay small."""

import re
from collections.abc import Iterable
from itertools import accumulate

_LEFT_OUT = re.compile(
    r"transformers\.(models\.(?!auto\b)|utils\.dummy_)|transformer_engine\.jax\b"
)
# The one package whose imports from outside are exports: kernels of TE's compiled extension.
OFFERS_COMPILED = "transformer_engine.pytorch.optimizers"
_SYLLABLE = re.compile(r"[A-Z]?[a-z]+|[A-Z]|\d")


def is_left_out(module: str) -> bool:
    """True of transformers' models and its placeholders, and of TE's JAX side."""
    return _LEFT_OUT.match(module) is not None


def lists_member(package: str, name: str) -> bool:
    """Whether a class's attribute of this name is listed."""
    return not name.startswith("__" if package == "transformer_engine" else "_")


def model_names(modules: Iterable[str]) -> frozenset[str]:
    folders = (module for module in modules if module.startswith("transformers.models."))
    return frozenset(name.split(".")[2].replace("_", "") for name in folders if is_left_out(name))


def is_named_after(name: str, models: frozenset[str]) -> bool:
    """Whether it starts with a model's name, as `Qwen3MoeConfig` does. Those are not listed."""
    syllables = _SYLLABLE.findall(re.sub("^(TF|Flax)", "", name))
    return name[:1].isupper() and any(start.lower() in models for start in accumulate(syllables))
