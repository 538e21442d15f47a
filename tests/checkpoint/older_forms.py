"""What TE 1.x and AMD's fork write, pickled by Python from classes defined as theirs are."""

import enum
import io
import pickle
import sys
from contextlib import contextmanager
from dataclasses import dataclass
from types import ModuleType
from typing import NamedTuple
from unittest import mock

import torch

RECIPE = "transformer_engine.common.recipe"


@contextmanager
def defined(module, **objects):
    """While this lasts they pickle as that module's, whether or not TE is installed."""
    parts = module.split(".")
    names = (".".join(parts[: count + 1]) for count in range(len(parts)))
    modules = {name: ModuleType(name) for name in names}
    for name, obj in objects.items():
        obj.__module__, obj.__qualname__ = module, name
        setattr(modules[module], name, obj)
    with mock.patch.dict(sys.modules, modules):
        yield


class Call:
    """Pickles as a call of the function."""

    def __init__(self, function, *args):
        self.function, self.args = function, args

    def __reduce_ex__(self, _):
        return self.function, self.args


def as_tensor(data):
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def in_bytes_io(state):
    torch.save(state, file := io.BytesIO())
    return file


def delayed_fields(history, largest):
    fields = {"extra_fp8_variables": {"fp8_checkpoint": True, "num_gemms": 1}}
    fields["extra_fp8_variables"] |= {"fp8_max_fwd": largest, "fp8_max_bwd": 57344}
    fields |= {"scale_fwd": torch.tensor(largest) / history.amax(0), "amax_history_fwd": history}
    backward = history[:, :2].clone()
    return fields | {"scale_bwd": 57344 / backward.amax(0), "amax_history_bwd": backward}


def first_generation(fields):
    inverses = {
        f"scale_inv_{direction}": 1 / fields[f"scale_{direction}"] for direction in ("fwd", "bwd")
    }
    return fields | inverses


def amd(helper_name, fields):
    """Each format's largest value is a pair: in OCP, and in FNUZ."""

    class Helper(NamedTuple):
        fwd: tuple
        bwd: tuple

    class Format(enum.Enum):
        HYBRID = Helper((448, 240), (57344, 57344))

    @dataclass
    class DelayedScaling:
        margin: int = 0
        fp8_format: Format = Format.HYBRID
        amax_history_len: int = 4
        amax_compute_algo: str = "max"

    with defined(RECIPE, Format=Format, DelayedScaling=DelayedScaling, **{helper_name: Helper}):
        return as_tensor(pickle.dumps({"recipe": DelayedScaling(), **fields}))


# By form: the largest E4M3 value on the GPU that wrote it, and how the state is packed.
STATES = {
    "nvidia-0.10": (448, lambda fields: as_tensor(pickle.dumps(first_generation(fields)))),
    "nvidia-1.13": (448, lambda fields: in_bytes_io(first_generation(fields))),
    "mi300-1.x": (240, lambda fields: in_bytes_io(first_generation(fields))),
    "mi300-2.x": (240, lambda fields: amd("_FormatHelper", fields)),
    "mi355-2.x": (448, lambda fields: amd("_FormatHelper", fields)),
    "mi300-later": (240, lambda fields: amd("_FormatHelperFP8", fields)),
    "mi355-later": (448, lambda fields: amd("_FormatHelperFP8", fields)),
}


def save_with_float8(path, state, key, qdata, scale_inv, is_first_generation=False, kind="e4m3"):
    """Before TE 2 the tensor had no shape, and its enum one member fewer ahead of FP8."""

    class DType:
        def __init__(self, number):
            self.number = number

        def __getstate__(self):
            return self.number

    class Float8Tensor:
        @classmethod
        def _make_in_reduce_ex(cls):
            raise AssertionError("never called")

    number = {"e4m3": 7, "e5m2": 8}[kind] - is_first_generation
    args = (qdata, DType(number), torch.tensor([scale_inv]), torch.bfloat16, qdata.shape)
    tensor = Call(Float8Tensor._make_in_reduce_ex, *args[: 4 if is_first_generation else 5])
    with (
        defined("transformer_engine_torch", DType=DType),
        defined("transformer_engine.pytorch.tensor.float8_tensor", Float8Tensor=Float8Tensor),
    ):
        torch.save({key: tensor, **state}, path)


class Written(NamedTuple):
    weight: torch.Tensor
    history: torch.Tensor


def write_linear(path, form):
    """A `te.Linear(32, 16)` with an FP8 weight, after four steps of delayed scaling."""
    largest, packed = STATES[form]
    generator = torch.Generator().manual_seed(0)
    history = 1 + torch.rand(4, 3, generator=generator)
    dtype = torch.float8_e4m3fnuz if largest == 240 else torch.float8_e4m3fn
    values = (torch.rand(16, 32, generator=generator) * 2 - 1) * largest
    values[0, :4] = torch.tensor([1, 2, 3, 4]) * 2.0**-10  # OCP has only the even ones
    qdata, scale_inv = values.to(dtype), 2.0**-9
    state = {"bias": torch.zeros(16, dtype=torch.bfloat16)}
    state["_extra_state"] = packed(delayed_fields(history, largest))
    is_old = not form.endswith(("2.x", "later"))
    save_with_float8(path, state, "weight", qdata.view(torch.uint8), scale_inv, is_old)
    return Written((qdata.float() * scale_inv).bfloat16(), history)
