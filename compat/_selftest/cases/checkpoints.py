"""A model that is saved and loaded holds and computes what it did before."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import torch
from torch import nn

import compat
from compat._selftest.fixtures.quantized import FORMATS, uneven
from compat._selftest.fixtures.recipes import forget_other_models
from compat._selftest.fixtures.te_models import Case, Modules, held_by, linear, read_as_held
from compat._selftest.suite import Suite, assert_same, expect

OF_TE, OF_TORCH = Suite(), Suite()
MODELS = {
    "bf16": Case(Modules),
    "current": Case(Modules, "current"),
    "delayed": Case(Modules, "delayed"),
    "current-fp8weights": Case(Modules, "current", True),
    "delayed-fp8weights": Case(Modules, "delayed", True),
    "block-fp8weights": Case(linear, "block", True),
    "rows-fp8weights": Case(linear, "rows", True),
}
_IN_WHOLE_BLOCKS = {
    f"{name}-whole-blocks": Case(partial(linear, 256, 512, bias=False), name, True)
    for name in ("block", "mxfp8", "nvfp4")
}


@contextmanager
def _saved(model: nn.Module) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        compat.save_checkpoint(model, path := Path(folder, "model.safetensors"))
        yield path


@OF_TE.case(case=MODELS | _IN_WHOLE_BLOCKS, has_run={"into a new one": False, "a used one": True})
def round_trip(_: object, case: Case, has_run: bool) -> None:
    """The input's gradient comes from the column-wise layout, so a stale one would show."""
    saved = case.used(seed=0)
    with _saved(saved) as path:
        assert_same(read_as_held(path), held_by(saved))
        expected = case.seeded_passes(saved)
        forget_other_models()
        model = case.used(seed=1) if has_run else case.build(seed=1)
        parameters = list(map(id, model.parameters()))
        compat.load_checkpoint(model, path)
    expect(parameters == list(map(id, model.parameters())), "loading replaced a parameter")
    assert_same(case.seeded_passes(model), expected)


@OF_TORCH.case(format=[None, *FORMATS])
def round_trip_of_experts(device: str, format: str | None) -> None:
    def experts(seed: int) -> nn.ParameterDict:
        torch.manual_seed(seed)
        weight = uneven(3, 160, 48, device=device)
        weight = compat.quantize(weight, format) if format else weight
        return nn.ParameterDict({"weight": nn.Parameter(weight, requires_grad=False)})

    saved, model = experts(0), experts(1)
    expected = compat.dequantize(saved["weight"])
    with _saved(saved) as path:
        assert_same(read_as_held(path), {"weight": expected.cpu()})
        compat.load_checkpoint(model, path)
    assert_same(compat.dequantize(model["weight"]), expected)
