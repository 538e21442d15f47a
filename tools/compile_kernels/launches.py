"""Finds out what the cases launch on a GPU, and picks which of those launches to compile."""

import importlib
import math
from contextlib import nullcontext
from typing import NamedTuple
from unittest.mock import patch

import triton
from packaging.version import Version
from triton.compiler import ASTSource

from compat._backends.kernels import launch as kernel_launch
from tools.compile_kernels.cases import CASES
from tools.compile_kernels.targets import TARGETS, compile_for, posing_as, tensors_over_2_gib

# With the tiles, these decide which loops a kernel has, and so make a configuration.
_SHAPING = ("PRECISION", "PAIRING", "ELEMENT", "SCALE", "LOOP", "FLATTEN")


class Launch(NamedTuple):
    arch: str
    kernel: str  # its full name
    tiles: tuple[int, ...]  # its config's three blocks, `num_warps` and `num_stages`
    arguments: dict[str, str]  # each constant's value, or else a type and what is known of it
    specialization: tuple  # its signature, constants and attributes, as Triton found them
    with_te_knobs: bool = False

    @property
    def configuration(self):
        shaping = (self.arguments[name] for name in _SHAPING if name in self.arguments)
        words = (self.arch, short(self.kernel), "x".join(map(str, self.tiles)), *shaping)
        return " ".join((*words, "te-knobs") if self.with_te_knobs else words)

    def compile(self):
        compile_for(TARGETS[self.arch])
        module, _, name = self.kernel.rpartition(".")
        kernel = getattr(importlib.import_module(module), name)
        with triton.knobs.amd.scope():
            for knob in TARGETS[self.arch].te_knobs if self.with_te_knobs else ():
                setattr(triton.knobs.amd, knob, True)
            options = dict(zip(("num_warps", "num_stages"), self.tiles[3:], strict=True))
            source = ASTSource(kernel, *self.specialization)
            return triton.compile(source, options=options | {"enable_fp_fusion": True})


def short(name):
    return ".".join(name.split(".")[-2:])


def record(arch):
    """Each distinct launch. Triton specializes it as ever, and then stops short of compiling."""
    launches, configs, call = {}, [], kernel_launch.Launch.__call__

    def note_config(self, *operands):
        configs[:] = [self._config]
        call(self, *operands)

    def note(*, key, fn, compile, **_):
        kernel = f"{fn.module}.{fn.name}"
        if (kernel, key) not in launches:
            arguments = _arguments(fn.jit_function.arg_names, compile)
            tiles = configs[-1][:5]
            data = (compile["signature"], compile["constants"], compile["configs"][0])
            launches[kernel, key] = Launch(arch, kernel, tiles, arguments, data)
        return True

    target = TARGETS[arch]
    with triton.knobs.runtime.scope(), patch.object(kernel_launch.Launch, "__call__", note_config):
        triton.knobs.runtime.jit_cache_hook = note
        for sizes in (nullcontext, tensors_over_2_gib) if target.is_amd else (nullcontext,):
            with posing_as(target), sizes():
                for case in CASES:
                    case()
    return list(launches.values())


def _arguments(names, compile):
    def describe(place, name):
        if (place,) in compile["constants"]:
            return str(compile["constants"][place,])
        known = compile["configs"][0].get((place,), ())
        return str(compile["signature"][name]) + "".join(f":{number}" for _, number in known)

    return {name: describe(place, name) for place, name in enumerate(names)}


def pick(launches):
    """A few launches that cover every configuration, and every form of each kernel's arguments.

    All combinations run to thousands, and would take hours.
    """
    by_kernel = {}
    for launch in launches:
        traits = {launch.configuration, *launch.arguments.items()}
        by_kernel.setdefault((launch.arch, launch.kernel), []).append((launch, traits))
    for candidates in by_kernel.values():
        missing = set().union(*(traits for _, traits in candidates))
        while missing:
            launch, traits = max(candidates, key=lambda pair: len(pair[1] & missing))
            missing -= traits
            yield launch


def under_te_knobs(launches, *, every):
    """AMD's launches again, under the compiler settings that AMD's TE can leave switched on.

    Those change how loads are pipelined, so without `every` it takes each kernel's largest tiles.
    """
    # Triton 3.4 cannot lower asynchronous copies in the dequantizing GEMM, and predates that TE.
    if Version(triton.__version__).release < (3, 5):
        return []
    on_amd = (launch for launch in launches if TARGETS[launch.arch].te_knobs)
    again = [launch._replace(with_te_knobs=True) for launch in on_amd]
    if every:
        return again
    by_size = sorted(again, key=lambda launch: math.prod(launch.tiles))
    return list({(launch.arch, launch.kernel): launch for launch in by_size}.values())
