"""Turns what a pickle gave into plain data and tensors that are read on demand."""

from pathlib import PurePosixPath
from typing import Any

import torch

from compat._checkpoint.files.allowed import OWN_WEIGHT, TORCH_DTYPES
from compat._checkpoint.files.limits import Refusal, check_depth, shape_of, sizes
from compat._checkpoint.files.pickles import Named, Reading, Record
from compat._checkpoint.files.regions import Region, Storage
from compat._checkpoint.files.te_records import Members, grouped_members, is_te_tensor, te_tensor
from compat._checkpoint.files.torch_files import TypedStorage, read_torch_file
from compat._checkpoint.lazy import Lazy
from compat._checkpoint.quantized import PICKLE_VERSION, Encoding, Layout, Quantized

_NUMPY_KINDS = {"f": "float", "i": "int", "u": "uint", "c": "complex"}
_COST_OF_A_TENSOR = 10  # in a budget's steps


class Interpreter:
    def __init__(self, reading: Reading, name: str) -> None:
        self.reading, self.name = reading, name
        self._done: dict[tuple[int, int], tuple[Any, Any, int, int]] = {}

    def plain(self, node: Any, depth: int = 0) -> Any:
        """An object becomes its fields, or else its arguments; a class or a constant its name."""
        check_depth(depth)
        budget = self.reading.budget
        budget.spend(1, len(node) if isinstance(node, str | bytes) else 0)
        if not isinstance(node, dict | list | tuple | Record | Named):
            return node
        # What a pickle refers to again costs as much again, since whoever walks the result pays.
        if done := self._done.get((id(node), depth)):
            budget.spend(*done[2:])
            return done[1]
        steps, size = budget.steps, budget.bytes
        result = self._plain(node, depth)
        self._done[id(node), depth] = (node, result, steps - budget.steps, size - budget.bytes)
        return result

    def _plain(self, node: Any, depth: int) -> Any:
        node = self.tensor(node)
        match node:
            case Members():
                return node
            case TypedStorage(storage, dtype):
                return storage.tensor(dtype, (storage.size // dtype.itemsize,))
            case dict():
                return {self._key(key): self.plain(each, depth + 1) for key, each in node.items()}
            case list() | tuple():
                return type(node)(self.plain(each, depth + 1) for each in node)
            case Named(name):
                return self.plain(name)
            case Record():
                return self.plain(self._contents(node), depth + 1)
        return node

    def tensor(self, node: Any) -> Any:
        """The tensor that a record stands for. Anything else is returned as it is."""
        if not isinstance(node, Record):
            return node
        self.reading.budget.spend(_COST_OF_A_TENSOR)
        if is_te_tensor(node):
            return te_tensor(node, self.tensor)
        if node.name == OWN_WEIGHT:
            return self._own_weight(*node.args)
        match node.name.rpartition(".")[2] if node.name.startswith(("torch.", "numpy.")) else "":
            case "_rebuild_tensor" | "_rebuild_tensor_v2":
                return self._strided(node.args[:4], None, *node.args[6:])
            case "_rebuild_tensor_v3":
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
                scalar = self._array(node.args[1], node.args[0], (), False)
                return scalar.read().item() if isinstance(scalar, Lazy) else scalar
        return node

    def _own_weight(self, version: Any, *fields: Any) -> Quantized:
        if version != PICKLE_VERSION:
            raise Refusal("holds a quantised weight from a newer te-compat. Upgrade it.")
        shape, dtype, encoding, is_swapped, parts, _is_parameter = fields
        layout = Layout(*map(self.tensor, parts))
        described = (shape_of(shape), TORCH_DTYPES[dtype.name], Encoding(*encoding))
        return Quantized(*described, layout, is_swapped=bool(is_swapped))

    def _key(self, key: Any) -> Any:
        if isinstance(key, tuple):
            return tuple(map(self._key, key))
        return str(self.plain(key)) if isinstance(key, Record) else self.plain(key)

    def _contents(self, record: Record) -> Any:
        if record.name == "_io.BytesIO":
            return record.state[0]
        if record.name.startswith("pathlib."):
            return str(PurePosixPath(*self.plain(record.args)))
        if record.name == "torch.device":
            return ":".join(map(str, self.plain(record.args)))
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
        dtype = TORCH_DTYPES[dtype.name] if dtype else typed.dtype
        tensor = typed.storage.tensor(dtype, shape_of(shape), sizes([offset])[0], sizes(strides))
        self.reading.budget.spend(size=max(tensor.nbytes - typed.storage.size, 0))  # if expanded
        return tensor

    def _subclass(self, rebuild: Named, kind: Named, args: tuple[Any, ...], state: Any) -> Any:
        if not rebuild.name.endswith("_rebuild_wrapper_subclass"):
            return self.tensor(Record(rebuild.name, args))
        fields = Record(kind.name, (), state).fields
        if kind.name.endswith(".GroupedTensor"):
            return grouped_members(fields, args[2], self.tensor)
        if kind.name.endswith(".FSDPAGTensor"):  # AMD's wrapper of a plain weight
            return self.tensor(fields["_data"])
        raise Refusal(
            f"holds a {kind.name}, whose values only its own code can give. Save them as a plain "
            "tensor, or with save_checkpoint or torch.distributed.checkpoint."
        )

    def _storage(self, record: Record) -> Any:
        """A storage pickled outside `torch.save` is a whole file of the old kind."""
        if record not in self.reading.storages:
            (data,) = record.args
            region = Region.of_bytes(data, self.name)
            self.reading.storages[record] = read_torch_file(region, self.reading)
        return self.reading.storages[record]

    def _array(self, data: Any, dtype: Record, shape: Any, is_fortran: bool) -> Any:
        """One that torch has no dtype for is its objects, or its bytes."""
        code, order = dtype.args[0], dtype.state[1]
        is_number = code[0] in _NUMPY_KINDS and code[1:].isdigit()
        name = _NUMPY_KINDS[code[0]] + str(8 * int(code[1:])) if is_number else None
        found = torch.bool if code == "b1" else TORCH_DTYPES.get(f"torch.{name}")
        if found is None or order == ">" or not isinstance(data, bytes):
            return data
        storage, shape = Storage.of(Region.of_bytes(data, self.name)), shape_of(shape)
        if not is_fortran:
            return storage.tensor(found, shape)
        axes = range(len(shape))[::-1]
        return storage.tensor(found, shape[::-1]).viewed(lambda array: array.permute(*axes))
