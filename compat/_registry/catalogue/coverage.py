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
    folders = (each for each in modules if each.startswith("transformers.models."))
    return frozenset(each.split(".")[2].replace("_", "") for each in folders if is_left_out(each))


def is_named_after(name: str, models: frozenset[str]) -> bool:
    """As `Qwen3MoeConfig` is after `qwen3_moe`. Of the models' exports, only others are listed."""
    syllables = _SYLLABLE.findall(re.sub("^(TF|Flax)", "", name))
    return name[:1].isupper() and any(start.lower() in models for start in accumulate(syllables))
