"""Describes the public API of whichever te-compat is imported, as plain data."""

import argparse
import contextlib
import inspect
import tempfile
from pathlib import Path
from unittest import mock

import torch

import compat
from compat._cli import main
from compat._registry.catalogue.queries import load
from compat._registry.names import TOP_LEVEL, bare_paths

DATA = Path(__file__).parents[1] / "data"


def signatures():
    """For each function, each parameter's kind and default. A private sentinel shows as `...`."""
    functions = {name: getattr(compat, name) for name in compat.__all__}
    return {
        name: {p.name: [p.kind.name, _default(p)] for p in inspect.signature(f).parameters.values()}
        for name, f in functions.items()
        if not isinstance(f, type)
    }


def _default(parameter):
    if parameter.default is parameter.empty:
        return None
    is_literal = isinstance(parameter.default, str | int | float | tuple | None)
    return repr(parameter.default) if is_literal else "..."


def flags():
    """For each command, what each flag and positional argument takes."""
    with (
        mock.patch.object(argparse.ArgumentParser, "parse_args", autospec=True) as parse,
        contextlib.suppress(SystemExit),
    ):
        parse.side_effect = SystemExit
        main([])
    return dict(_flags(parse.call_args.args[0]))


def _flags(parser):
    own = {}
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for command in action.choices.values():
                yield from _flags(command)
            continue
        for name in action.option_strings or [action.dest]:
            own[name] = {
                "nargs": action.nargs,
                "required": action.required,
                "choices": action.choices and list(action.choices),
            }
    yield parser.prog, own


def bare_names():
    """The path of each unambiguous one, among the catalog's names and transformers' exports."""
    import transformers

    catalogs = [load(package) for package in TOP_LEVEL]
    names = {*dir(transformers), *(name for known in catalogs for name in known.keys_by_name)}
    found = {name: bare_paths(name, catalogs) for name in sorted(filter(str.isidentifier, names))}
    return {name: paths[0] for name, paths in found.items() if len(paths) == 1}


def attributes():
    """The public attributes of each kind of object that a call returns."""
    model, problems, report = torch.nn.Linear(4, 4), [], compat.probe()
    with compat.register_backend("ours", print, print, obstacles=problems.append) as handle:
        explanation = compat.explain_grouped_mm(model.weight, model.weight[None], torch.tensor([4]))
    with tempfile.TemporaryDirectory() as folder:
        compat.save_checkpoint(model, Path(folder, "file"))
        loaded = compat.load_checkpoint(model, Path(folder, "file"))
    checkpoint = compat.read_checkpoint(DATA / "checkpoints/te2.9.0-delayed.portable")
    objects = {
        "handle": handle,
        "use_experts": compat.use_experts(),
        "probe": report,
        "probe.te": report.te,
        "probe.torch": report.torch,
        "supports": compat.supports("fp8"),
        "fp8_format": compat.fp8_format(),
        "read_checkpoint": checkpoint,
        "read_checkpoint.fp8": checkpoint.fp8["mlp"],
        "load_checkpoint": loaded,
        "quantize": compat.quantize(model.weight[None], "fp8"),
        "explain_grouped_mm": explanation,
        "obstacles": problems[0],
        "apply_lora": (patched := compat.apply_lora(model, "all-linear")),
        "apply_lora.layers": patched.layers[0],
        "lora_A": model.lora_A["default"],
        "merge_lora": compat.merge_lora(model),
    }
    return {name: _public(value) for name, value in objects.items()}


def _public(value):
    """Without the methods that only FSDP2 calls."""
    bases = [
        base for base in ((), torch.ones(1), torch.nn.Module()) if isinstance(value, type(base))
    ]
    names = set(dir(value)).difference(*map(dir, bases))
    return sorted(name for name in names if not name.startswith(("_", "fsdp_")))
