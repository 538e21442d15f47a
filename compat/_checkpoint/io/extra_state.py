"""Decodes every form that a TE module's `_extra_state` has had, and encodes our hooks' form.

Ours is padded to a size that does not depend on the state: `torch.distributed.checkpoint` loads
into a tensor of the saved size, which a freshly built model could not otherwise know.
"""

import io
from typing import Any

import torch
from torch import Tensor

from compat._checkpoint.io import portable
from compat._checkpoint.io.limits import Budget, refusing
from compat._checkpoint.io.pickles import AllowList, Named, Reading, Record, unpickle
from compat._checkpoint.io.records import Interpreter
from compat._checkpoint.io.regions import Region
from compat._checkpoint.io.safetensors_files import read_header
from compat._checkpoint.io.torch_files import PICKLE_STARTS, ZIP_START, read_torch_file
from compat._te.fp8_state import TENSORS, Fp8State
from compat._utils.lazy import Lazy, bytes_of

KEY = "_extra_state"
# Our form: 4 bytes for TE, the magic, an 8-byte length, a portable checkpoint, then zeros.
# Without our hooks TE unpickles the first 4. A state with no scales reads as None and is skipped.
_PICKLED_NONE, _NO_PICKLE = b"\x80\x04N.", bytes(4)
_MAGIC = b"tecompat"
_LENGTH_OFFSET, _PAYLOAD_OFFSET = 12, 20
_TE_KEYS = {"extra_fp8_variables", *TENSORS}
_MODES = {"forward", "backward"}  # of a fusible operation
_OLD_MODES = ("input", "param", "grad_output")  # in TE 1.x
# TE's `recipe.Format` members, by their OCP maxima for the forward and the backward pass.
_RECIPE_FORMATS = {
    (448, 448): "E4M3",
    (57344, 57344): "E5M2",
    (448, 57344): "HYBRID",
    (6, 6): "E2M1",
    (114688, 114688): "UE5M3",
}
_OCP_MAX, _FNUZ_MAX = 448, 240


def is_extra_state(key: str) -> bool:
    return key.rpartition(".")[2] == KEY


def module_of(key: str) -> str:
    return key.removesuffix(KEY).removesuffix(".")


def decode(value: Any, interpreter: Interpreter) -> Any:
    """An `Fp8State`; None if it is empty; or the value itself if it is not TE's."""
    if value is None or (isinstance(value, Lazy) and not value.nbytes):
        return None
    data, reading = value, interpreter.reading
    if isinstance(value, Lazy) and value.dtype == torch.uint8 and len(value.shape) == 1:
        reading.budget.spend(size=value.nbytes)
        if is_embedded(packed := value.read()):
            return _unpack(packed, interpreter.name)
        data = bytes(bytes_of(packed))
    if not (isinstance(data, bytes) and data.startswith((ZIP_START, *PICKLE_STARTS))):
        return value
    if isinstance(value, bytes):  # from a BytesIO, which TE 1.x filled with torch.save
        state = read_torch_file(Region.of_bytes(data, interpreter.name), reading)
    else:
        state = unpickle(io.BytesIO(data), reading)
    if state is None or state == {}:
        return None
    if not isinstance(state, dict):
        return value
    has_modes = all(isinstance(mode, dict | None) for mode in state.values())
    if has_modes and state.keys() <= _MODES:
        state = {key: item for mode in state.values() for key, item in (mode or {}).items()}
    elif has_modes and state.keys() <= set(_OLD_MODES):
        state = _join_old_modes(state, interpreter)
    is_te = isinstance(state.get("recipe"), Record) or state.keys() & _TE_KEYS
    return _fp8_state(state, interpreter) if is_te else value


def decode_in_memory(value: Any, name: str) -> Any:
    """`decode` for a value in a state dict."""
    data = value.getvalue() if isinstance(value, io.BytesIO) else value
    data = Lazy.of(data) if isinstance(data, torch.Tensor) else data
    with refusing(name), AllowList().enforced() as allow_list:
        state = decode(data, Interpreter(Reading(Budget(0), allow_list), name))
    return state if isinstance(state, Fp8State | None) else value


def size_for(slots: int, amax_history_len: int) -> int:
    """The padded size. It is part of the file format: saved DCP checkpoints depend on it."""
    return 4096 + slots * (4 * (amax_history_len + 1) + 16)


def is_embedded(value: Any) -> bool:
    if not (isinstance(value, Tensor) and value.dtype == torch.uint8 and value.dim() == 1):
        return False
    return not value.is_meta and bytes_of(value[len(_NO_PICKLE) : _LENGTH_OFFSET]) == _MAGIC


def pack(state: Fp8State | None, size: int) -> Tensor:
    """Encode the state as bytes, padded to `size`. The result is longer if it does not fit."""
    file = io.BytesIO()
    portable.write(file, {"state": state})
    start = _NO_PICKLE if state and state.tensors else _PICKLED_NONE
    data = start + _MAGIC + len(file.getvalue()).to_bytes(8, "little") + file.getvalue()
    return torch.frombuffer(bytearray(data.ljust(size, b"\0")), dtype=torch.uint8)


def _unpack(packed: Tensor, name: str) -> Fp8State | None:
    region = Region.of_bytes(bytes_of(packed), name)
    size = int.from_bytes(region.part(_LENGTH_OFFSET, 8).read(), "little")
    state = portable.read(read_header(region.part(_PAYLOAD_OFFSET, size)))["state"]
    if not isinstance(state, Fp8State | None):
        raise TypeError("an FP8 state is something else")
    return state


def _join_old_modes(modes: dict[str, Any], interpreter: Interpreter) -> dict[str, Any]:
    """Join the states of a TE 1.x operation: the input's slots come before the weight's."""
    filled = [modes[name] for name in _OLD_MODES if modes.get(name)]
    joined = {key: value for mode in filled for key, value in mode.items()}
    for name in TENSORS:
        if parts := [_read(mode[name], interpreter) for mode in filled if name in mode]:
            joined[name] = Lazy.of(torch.cat(parts, -1))
    return joined


def _read(node: Any, interpreter: Interpreter) -> torch.Tensor:
    tensor = interpreter.tensor(node)
    interpreter.reading.budget.spend(size=tensor.nbytes)
    values: torch.Tensor = tensor.read()  # in its strides, which `with_experts_own_scales` needs
    return values


def _fp8_state(state: dict[str, Any], interpreter: Interpreter) -> Fp8State:
    tensors: dict[str, Any] = {
        key: _read(state[key], interpreter) for key in TENSORS if key in state
    }
    variables = state.get("extra_fp8_variables", {})
    maxima = [variables.get(f"fp8_max_{direction}") for direction in ("fwd", "bwd")]
    fnuz = {_FNUZ_MAX: True, _OCP_MAX: False}.get(maxima[0])
    if isinstance(record := state.get("recipe"), Record):
        fields = record.fields
        recipe = {"name": record.name.rpartition(".")[2].removeprefix("TE")}  # Megatron's prefix
        for name, value in fields.items():
            if name.startswith("_"):
                continue
            if not (name.endswith("_format") and isinstance(value, Record | Named)):
                recipe[name] = interpreter.plain(value)
            elif isinstance(value, Named):  # Pythons pickle an enum's member by name or by value
                recipe[name] = value.name.rpartition(".")[2]
            else:
                recipe[name] = _recipe_format(value.args[0].args)
        if fnuz is None and isinstance(fp8_format := fields.get("fp8_format"), Record):
            forward_max = fp8_format.args[0].args[0]
            fnuz = None if isinstance(forward_max, tuple) else bool(forward_max == _FNUZ_MAX)
    else:  # TE 1.x had one recipe, and did not save it
        name = _recipe_format(maxima) if all(maxima) else "HYBRID"
        recipe = {"name": "DelayedScaling", "fp8_format": name}
    return Fp8State(recipe, **tensors, fnuz=fnuz)


def _recipe_format(maxima: Any) -> str:
    """Name a `recipe.Format` by its maxima. AMD's TE 2.x gives each as an (OCP, FNUZ) pair."""
    forward, backward = (top[0] if isinstance(top, tuple) else top for top in maxima)
    in_ocp = tuple(_OCP_MAX if top == _FNUZ_MAX else top for top in (forward, backward))
    return _RECIPE_FORMATS.get(in_ocp, "unknown")  # type: ignore[arg-type]
