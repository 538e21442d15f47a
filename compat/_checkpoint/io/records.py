"""Turns a pickle's records into plain data and lazy tensors."""

import math
from collections import Counter
from pathlib import PurePosixPath
from typing import Any, NamedTuple

import numpy as np

from compat._checkpoint.io.limits import check_depth, shape_of, sizes
from compat._checkpoint.io.pickles import OWN_WEIGHT, TORCH_DTYPES, Named, Reading, Record, dtype_of
from compat._checkpoint.io.regions import Region, Storage
from compat._checkpoint.io.te_records import Members, grouped_members, is_te_tensor, te_tensor
from compat._checkpoint.io.torch_files import TypedStorage, read_torch_file
from compat._checkpoint.io.values import from_parts, is_safe_key, numpy_dtype
from compat._quant.formats import stored_format
from compat._quant.tensor import PICKLE_VERSION, Layout, Quantized
from compat._utils.errors import Refusal
from compat._utils.lazy import Lazy

_CYCLE = "<cycle>"  # stands for a reference to an object from inside itself
_STEPS_PER_TENSOR = 10
# Megatron puts this in the place of torch's `_load_from_bytes`.
_MEGATRON_STORAGE = "megatron.core.safe_globals.safe_load_from_bytes"


class _Visit(NamedTuple):
    node: Any  # kept alive, so that its id is not reused
    result: Any
    steps: int
    size: int


class Interpreter:
    def __init__(self, reading: Reading, name: str) -> None:
        self.reading, self.name = reading, name
        self._visits: dict[tuple[int, int], _Visit] = {}  # by the node's id and depth
        self._ancestors: set[int] = set()

    def plain(self, node: Any, depth: int = 0) -> Any:
        """An object becomes its fields, or else its arguments; a class or a constant its name."""
        check_depth(depth)
        budget = self.reading.budget
        budget.spend(1, len(node) if isinstance(node, str | bytes) else 0)
        if not isinstance(node, dict | list | tuple | Record | Named):
            return node
        if id(node) in self._ancestors:
            return _CYCLE
        # A repeated node is charged again, since whoever walks the result visits it again.
        if visit := self._visits.get((id(node), depth)):
            budget.spend(visit.steps, visit.size)
            return visit.result
        steps, size = budget.steps, budget.bytes
        self._ancestors.add(id(node))
        result = self._plain(node, depth)
        self._ancestors.remove(id(node))
        visit = _Visit(node, result, steps - budget.steps, size - budget.bytes)
        self._visits[id(node), depth] = visit
        return result

    def _plain(self, node: Any, depth: int) -> Any:
        node = self.tensor(node)
        match node:
            case Members():
                return node
            case TypedStorage(storage, dtype):
                return storage.tensor(dtype, (storage.size // dtype.itemsize,))
            case dict():
                items = {self._key(key): self.plain(item, depth + 1) for key, item in node.items()}
                if len(items) < len(node):
                    raise Refusal("has a dict with two keys that read alike. Use text as its keys.")
                return items
            case list() | tuple():
                return type(node)(self.plain(item, depth + 1) for item in node)
            case Named(name):
                return self.plain(name)
            case Record():
                return _as_builtin(node, self.plain(self._contents(node), depth + 1))
        return node

    def tensor(self, node: Any) -> Any:
        """The tensor that a record stands for. Anything else is returned as it is."""
        if not isinstance(node, Record):
            return node
        self.reading.budget.spend(_STEPS_PER_TENSOR)
        if is_te_tensor(node):
            return te_tensor(node, self.tensor)
        if node.name == OWN_WEIGHT:
            return self._quantized_weight(*node.args)
        if node.name == _MEGATRON_STORAGE:
            return self._storage(node)
        match node.name.rpartition(".")[2] if node.name.startswith(("torch.", "numpy.")) else "":
            # After the view come `requires_grad` and the backward hooks, which are not read.
            case "_rebuild_tensor" | "_rebuild_tensor_v2":
                return self._strided(node.args[:4], None, *node.args[6:])
            case "_rebuild_tensor_v3":  # has a dtype before the flags
                return self._strided(node.args[:4], *node.args[6:])
            case "_rebuild_parameter" | "_rebuild_parameter_with_state":
                return self.tensor(node.args[0])
            case "_rebuild_from_type_v2":
                return self._subclass(*node.args)
            case "_rebuild_wrapper_subclass":
                raise Refusal("holds a tensor with no data. Save its values as a plain tensor.")
            case "_load_from_bytes":
                return self._storage(node)
            case "_reconstruct":
                _, shape, dtype, is_fortran, data = node.state
                return self._array(data, dtype, shape, is_fortran)
            case "_frombuffer":
                data, dtype, shape, order = node.args
                return self._array(data, dtype, shape, order == "F")
            case "scalar":
                return self._scalar(*node.args)
            case "dtype" if (dtype := _record_dtype(node)) is not None:
                return str(dtype)
        return node

    def _quantized_weight(self, version: Any, *fields: Any) -> Quantized:
        if version != PICKLE_VERSION:
            raise Refusal("holds a quantized weight from a newer te-compat. Upgrade it.")
        shape, dtype, format_fields, is_swapped, parts, *_ = fields
        layout, format = Layout(*map(self.tensor, parts)), stored_format(*format_fields)
        dtype = TORCH_DTYPES[dtype.name]
        return Quantized(shape_of(shape), dtype, format, layout, is_swapped=bool(is_swapped))

    def _key(self, key: Any) -> Any:
        if isinstance(key, tuple):
            return tuple(map(self._key, key))
        plain = self.plain(key)
        return plain if is_safe_key(plain) else str(plain)

    def _contents(self, record: Record) -> Any:
        if record.name == "_io.BytesIO":
            return record.state[0]
        if record.name.startswith("pathlib."):
            return str(PurePosixPath(*self.plain(record.args)))
        if record.name == "torch.device":
            return ":".join(map(str, self.plain(record.args)))
        if record.name.startswith("omegaconf."):  # without its parent and its type hints
            for name in record.fields.keys() & {"_content", "_val"}:
                return record.fields[name]
        if record.name in ("builtins.set", "builtins.frozenset", "collections.deque"):
            return record.items or [*(record.args[0] if record.args else ())]
        if record.items is not None or record.state is not None:
            return record.items or record.fields or record.state
        return record.args[0] if len(record.args) == 1 else record.args

    def _strided(self, view: tuple[Any, ...], dtype: Any, flags: Any = None) -> Lazy:
        storage, offset, shape, strides = view
        if flags:
            raise Refusal("holds a conjugated or negated view. Clone it before saving.")
        typed = self.tensor(storage)
        if not isinstance(typed, TypedStorage):
            raise TypeError("a tensor has no storage")
        dtype = dtype_of(dtype.name) if dtype else typed.dtype
        tensor = typed.storage.tensor(dtype, shape_of(shape), sizes([offset])[0], sizes(strides))
        self.reading.budget.spend(size=max(tensor.nbytes - typed.storage.size, 0))  # if expanded
        return tensor

    def _subclass(self, rebuild: Named, kind: Named, args: tuple[Any, ...], state: Any) -> Any:
        if not rebuild.name.endswith("_rebuild_wrapper_subclass"):
            return self.tensor(Record(rebuild.name, args))
        fields = Record(kind.name, (), state).fields
        if kind.name.endswith(".GroupedTensor"):
            _cls, _dtype, shape, *_ = args
            return grouped_members(fields, shape, self.tensor)
        if kind.name.endswith(".FSDPAGTensor"):  # AMD's wrapper of a plain weight
            return self.tensor(fields["_data"])
        raise Refusal(
            f"holds a {kind.name}, whose values only its own code can give. Save them as a plain "
            "tensor, or with save_checkpoint or torch.distributed.checkpoint."
        )

    def _storage(self, record: Record) -> Any:
        """Read a storage that was pickled outside `torch.save`: it is a whole legacy file."""
        if record not in self.reading.storages:
            (data,) = record.args
            region = Region.of_bytes(data, self.name)
            self.reading.storages[record] = read_torch_file(region, self.reading)
        return self.reading.storages[record]

    def _scalar(self, dtype: Record, data: Any) -> Any:
        """A NumPy scalar as Python's own number or text, where that holds the same value."""
        if (found := _record_dtype(dtype)) is None:
            return data
        self.reading.budget.spend(size=len(data))
        scalar = np.ndarray((), found, data)[()]
        return scalar if found.kind in "Mm" else scalar.item()

    def _array(self, data: Any, dtype: Record, shape: Any, is_fortran: bool) -> Any:
        """A NumPy array as a tensor, or as lists if torch lacks the dtype. Structs stay bytes."""
        shape, found = shape_of(shape), _record_dtype(dtype)
        data = data.args[0] if isinstance(data, Record) else data  # a bytearray
        if isinstance(data, list):  # of objects, which NumPy lists in C order
            return self._nested(data, shape)
        if found is None:
            return data
        native = found.newbyteorder("=")
        torch_dtype = TORCH_DTYPES.get(f"torch.{native.name}")
        if torch_dtype is None or not found.isnative:
            self.reading.budget.spend(size=len(data))
            array = np.ndarray(shape, found, data, order="F" if is_fortran else "C")
            if torch_dtype is None:
                self.reading.budget.spend(array.size)
                items = array.ravel()
                return self._nested([*items] if found.kind in "Mm" else items.tolist(), shape)
            data, is_fortran = array.astype(native).tobytes(), False
        storage = Storage.of(Region.of_bytes(data, self.name))
        if not is_fortran:
            return storage.tensor(torch_dtype, shape)
        axes = range(len(shape))[::-1]
        return storage.tensor(torch_dtype, shape[::-1]).viewed(lambda array: array.permute(*axes))

    def _nested(self, items: list[Any], shape: tuple[int, ...]) -> Any:
        if len(items) != math.prod(shape):
            raise ValueError("an array's shape does not match its items")
        self.reading.budget.spend(len(items) * len(shape))
        for size in reversed(shape[1:] if items else ()):
            items = [items[start : start + size] for start in range(0, len(items), size)]
        return items


def _record_dtype(record: Record) -> "np.dtype[Any] | None":
    code, order = record.args[0], record.state[1]
    if code in ("M8", "m8"):
        unit, count, *_ = record.state[8][1]
        code += "" if unit == b"generic" else f"[{count}{unit.decode()}]"
    return numpy_dtype(order + code)


def _as_builtin(record: Record, contents: Any) -> Any:
    """Rebuild a set, deque, Counter or the like. Any other object stays its `contents`."""
    module, _, kind = record.name.rpartition(".")
    match module, kind, contents:
        case "collections", "Counter", dict():
            return Counter(contents)
        case "collections", "deque", list():
            parts = [record.args[1] if len(record.args) > 1 else None, *contents]
        case "builtins", "bytearray", bytes() | ():
            parts = [contents or b""]
        case "builtins", _, list() | tuple():
            parts = [*contents]
        case _:
            return contents
    value = from_parts(kind, parts)
    return contents if value is None else value
