"""Checks that every kernel and every tile size in the package was compiled wherever it can run."""

import ast
import importlib
import inspect
from pathlib import Path

import triton

import compat._backends
from compat._backends.kernels import configs as gemm_tiles
from compat._backends.kernels.configs import Tiles
from compat._quant.formats import WEIGHT_FORMATS
from compat._registry.kernel_support import (
    adapter_kernels_are_faster,
    has_ragged_tma,
)
from tools.compile_kernels.launches import short

_ROOT = Path(compat._backends.__file__).parent
_HOPPER = "compat._backends.kernels.hopper"


def _has_fp8(gpu):
    return WEIGHT_FORMATS["fp8"].has_matrix_units(gpu)


# By the start of a name. Whatever is not here must be compiled for every target.
_ONLY_WHERE = {
    "hopper.": has_ragged_tma,
    "configs._TMA": has_ragged_tma,
    "configs._PORTABLE_ELSEWHERE": lambda gpu: gpu.arch not in gemm_tiles._PORTABLE,
    "configs._DECODING_BY_POINTERS": lambda gpu: True,
    "configs._DECODING": has_ragged_tma,
    "configs._SCALED_BY_POINTERS": _has_fp8,
    "configs._SCALED": has_ragged_tma,
    "scaled_gemm.": _has_fp8,
    "quantize_rows.": _has_fp8,
    "dense_lora.": adapter_kernels_are_faster,
    "gemm._TILES": adapter_kernels_are_faster,
}


def gaps(gpu, compiled):
    """The names of what `gpu` could launch, and is not among the `compiled` launches."""
    found = {each.kernel for each in compiled} | {each.tiles for each in compiled}
    declared = {**_kernels(gpu), **_tiles(gpu)}
    return [short(name) for name, it in declared.items() if it not in found and _runs(name, gpu)]


def _runs(name, gpu):
    rules = (rule for start, rule in _ONLY_WHERE.items() if short(name).startswith(start))
    return next(rules, lambda _: True)(gpu)


def _members(gpu):
    for path in sorted(_ROOT.rglob("*.py")):
        module = ".".join(("compat._backends", *path.relative_to(_ROOT).with_suffix("").parts))
        is_importable = module != _HOPPER or has_ragged_tma(gpu)
        if is_importable and any(word in path.read_text() for word in ("triton.jit", "Tiles(")):
            for name, value in vars(importlib.import_module(module)).items():
                yield f"{module}.{name}", value


def _kernels(gpu):
    """The functions that only the host can call, since no other one does."""
    functions = {value.fn for _, value in _members(gpu) if isinstance(value, triton.JITFunction)}
    called = {
        getattr(function.__globals__.get(node.id), "fn", None)
        for function in functions
        for node in ast.walk(ast.parse(inspect.getsource(function)))
        if isinstance(node, ast.Name)
    }
    names = sorted(f"{each.__module__}.{each.__name__}" for each in functions - called)
    return {name: name for name in names if name.startswith("compat.")}


def _tiles(gpu):
    found = {}
    for name, value in _members(gpu):
        if value is gemm_tiles._PORTABLE:
            value = value.get(gpu.arch)
        for key, each in value.items() if isinstance(value, dict) else [("", value)]:
            if isinstance(each, Tiles):
                found[f"{name} {key}".strip()] = each[:5]
    return found
