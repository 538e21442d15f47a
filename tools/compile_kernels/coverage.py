"""Checks that every kernel and every tile size in the package was compiled wherever it can run."""

import ast
import importlib
import inspect
from pathlib import Path

import triton

import compat._backends
from compat._backends.kernels import configs
from compat._backends.kernels.configs import TileConfig
from compat._quant.formats import WEIGHT_FORMATS
from compat._registry.kernel_support import adapter_kernels_are_faster, has_ragged_tma
from tools.compile_kernels.launches import short

_ROOT = Path(compat._backends.__file__).parent


def _has_fp8(gpu):
    return WEIGHT_FORMATS["fp8"].has_matrix_units(gpu)


# By the start of a name. Whatever is not here must be compiled for every target.
_ONLY_WHERE = {
    "quantize.": _has_fp8,
    "configs.TRANSPOSE": _has_fp8,
    "dense_lora.": adapter_kernels_are_faster,
    "configs.DENSE_LORA": adapter_kernels_are_faster,
}


def gaps(gpu, compiled):
    """The names of what `gpu` could launch, and is not among the `compiled` launches."""
    found = {launch.kernel for launch in compiled} | {launch.tiles[:4] for launch in compiled}
    declared = {**_kernels(), **_tiles(gpu)}
    return [short(name) for name, it in declared.items() if it not in found and _runs(name, gpu)]


def _runs(name, gpu):
    rules = (rule for start, rule in _ONLY_WHERE.items() if short(name).startswith(start))
    return next(rules, lambda _: True)(gpu)


def _members():
    for path in sorted(_ROOT.rglob("*.py")):
        module = ".".join(("compat._backends", *path.relative_to(_ROOT).with_suffix("").parts))
        if any(word in path.read_text() for word in ("triton.jit", "TileConfig(")):
            for name, value in vars(importlib.import_module(module)).items():
                yield f"{module}.{name}", value


def _kernels():
    """The functions that only the host can call, since no other one does."""
    functions = {value.fn for _, value in _members() if isinstance(value, triton.JITFunction)}
    called = {
        getattr(function.__globals__.get(node.id), "fn", None)
        for function in functions
        for node in ast.walk(ast.parse(inspect.getsource(function)))
        if isinstance(node, ast.Name)
    }
    names = sorted(f"{kernel.__module__}.{kernel.__name__}" for kernel in functions - called)
    return {name: name for name in names if name.startswith("compat.")}


def _applies(kernel, access, qualifier, gpu):
    is_replaced = not qualifier and (kernel, access, gpu.arch) in configs.TILES
    return (
        qualifier in ("", "few rows", gpu.arch)
        and not is_replaced
        and (access != "tma" or has_ragged_tma(gpu))
        and (kernel != "scaled" or _has_fp8(gpu))
    )


def _tiles(gpu):
    found = {}
    for name, value in _members():
        if value is configs.TILES:
            value = {key: config for key, config in value.items() if _applies(*key, gpu)}
        for key, config in value.items() if isinstance(value, dict) else [("", value)]:
            if isinstance(config, TileConfig):
                found[f"{name} {key}".strip()] = config[
                    :4
                ]  # the stages may give way to shared memory
    return found
