"""Reads a pickle into plain data and records. Nothing that it names is imported or called.

Python's unpickler is not used even with `find_class` narrowed: it allocates whatever a length or a
memo index asks for, sets attributes on what it is given, and hashes keys of any depth.
"""

import io
import pickletools
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch

from compat._checkpoint.io.limits import (
    MAX_INNER_TUPLES,
    MAX_INTEGER_BITS,
    MAX_KEY,
    Budget,
    over_limit,
)
from compat._checkpoint.io.regions import DTYPES
from compat._utils.errors import Refusal

TORCH_DTYPES = {str(dtype): dtype for dtype in (*DTYPES.values(), torch.complex128)}
_ALL_DTYPES = {str(value) for value in vars(torch).values() if isinstance(value, torch.dtype)}
_STORAGE_DTYPES = {
    "torch.DoubleStorage": torch.float64,
    "torch.FloatStorage": torch.float32,
    "torch.HalfStorage": torch.float16,
    "torch.BFloat16Storage": torch.bfloat16,
    "torch.ComplexDoubleStorage": torch.complex128,
    "torch.ComplexFloatStorage": torch.complex64,
    "torch.LongStorage": torch.int64,
    "torch.IntStorage": torch.int32,
    "torch.ShortStorage": torch.int16,
    "torch.CharStorage": torch.int8,
    "torch.ByteStorage": torch.uint8,
    "torch.BoolStorage": torch.bool,
    "torch.storage.UntypedStorage": torch.uint8,
}
OWN_WEIGHT = "compat._backends.quantized.weight.unpickle"
_TE = r"transformer_engine\.pytorch\.(\w+\.)+"
_PATTERNS = (
    # Python's own data
    r"builtins\.(dict|list|tuple|set|frozenset|bytes|bytearray|int|float|complex|slice|range)",
    r"builtins\.(str|bool|type)|typing\.\w+|_?operator\.getitem",  # in annotations
    r"builtins\.getattr",  # stands for a longer name, which must be allowed in turn
    r"collections\.(OrderedDict|defaultdict|Counter|deque)",
    r"_codecs\.encode|_io\.BytesIO|argparse\.Namespace|types\.SimpleNamespace",
    r"pathlib\.(_local\.)?(Pure)?(Posix|Windows)?Path",
    r"numpy\.(ndarray|dtype|_?core\.(multiarray\.(_reconstruct|scalar)|numeric\._frombuffer))",
    # torch
    r"torch\.(Size|device|Tensor|nn\.parameter\.Parameter|torch_version\.TorchVersion)",
    r"torch\._utils\._rebuild_(tensor(_v[23])?|parameter(_with_state)?|wrapper_subclass)",
    r"torch\.(_tensor\._rebuild_from_type_v2|storage\._load_from_bytes|serialization\._get_layout)",
    r"torch\.distributed\.checkpoint\.((metadata|planner)\.\w+|filesystem\._StorageInfo)",
    r"torch\.(_utils\._rebuild_qtensor|QU?Int\w+Storage|per_(tensor|channel)_\w+)",  # see dtype_of
    re.escape(OWN_WEIGHT),
    # Lightning's hyperparameters
    r"omegaconf\.(base|dictconfig|listconfig|tupleconfig|nodes)\.\w+",
    r"(lightning|lightning_fabric|pytorch_lightning)\.[\w.]+\.AttributeDict",
    # Transformer Engine, from both vendors
    r"transformer_engine\.common\.recipe\.[\w.]+",
    rf"(transformer_engine_(torch|extensions)\.|{_TE})(DType|Float8BlockScaleTensorFormat)(\.\w+)?",
    rf"{_TE}\w+(Quantizer|Tensor|TensorBase|TensorStorage|QuantizerRole)",
    rf"{_TE}_make_(\w+_)?in_reduce_ex",
    # Megatron's recipe, its save plans, and the enums and configs in a run's `args`
    r"megatron\.[\w.]+|signal\.Signals|torch\._C\.Generator|numpy\.dtypes\.\w+",
    r"torch\.(nn\.functional|_C\._nn)\.\w+",
)
_ALLOWED = re.compile("|".join(_PATTERNS), re.ASCII)
_LITERALS = {
    *("INT", "BININT", "BININT1", "BININT2", "LONG1", "LONG4", "BINFLOAT"),
    *("SHORT_BINSTRING", "BINSTRING", "SHORT_BINUNICODE", "BINUNICODE", "BINUNICODE8"),
    *("SHORT_BINBYTES", "BINBYTES", "BINBYTES8"),
}
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_DICTS = ("builtins.dict", "collections.OrderedDict", "collections.defaultdict")
_PYTHON_2 = {"long": "int", "unicode": "str", "xrange": "range"}  # torch.save's default protocol
_MAX_UNLISTED = 1000


@dataclass(frozen=True, slots=True)
class Named:
    """A class, function or constant."""

    name: str


@dataclass(eq=False, repr=False, slots=True)
class Record:
    """An object that was not built: the call that would make it, and what would fill it."""

    name: str
    args: tuple[Any, ...]
    state: Any = None
    items: Any = None  # of a subclass of dict or list

    @property
    def fields(self) -> dict[Any, Any]:
        """The object's attributes. A class with slots pickles them as a second dict."""
        parts = self.state if isinstance(self.state, tuple) else [self.state]
        return next((part for part in parts[:2] if isinstance(part, dict)), {})


@dataclass
class AllowList:
    """Collects the names that are not allowed, so that one refusal can give them all.

    Reading goes on meanwhile, which is safe since no name is imported or called.
    """

    also_allowed: Collection[str] = ()
    unlisted: dict[str, None] = field(default_factory=dict)

    def note(self, name: str) -> None:
        is_built_in = name in _ALL_DTYPES or name in _STORAGE_DTYPES or _ALLOWED.fullmatch(name)
        if not (is_built_in or any(f"{name}.".startswith(f"{n}.") for n in self.also_allowed)):
            self.unlisted[name] = None
            if len(self.unlisted) > _MAX_UNLISTED:
                raise over_limit(f"{_MAX_UNLISTED:,} classes that are not allowed")

    @contextmanager
    def enforced(self) -> Iterator["AllowList"]:
        """Refuse unlisted names on exit. This replaces any other error, which they may cause."""
        try:
            yield self
        except Exception:
            if not self.unlisted:
                raise
        if self.unlisted:
            raise Refusal(
                f"names {', '.join(map(repr, self.unlisted))}, which "
                f"{'are' if len(self.unlisted) > 1 else 'is'} not on the allow-list. Nothing was "
                "run. To read such objects as plain data, still running nothing, pass each name "
                "or its package in `allow`."
            )


@dataclass
class Reading:
    """What all the pickles of one checkpoint share."""

    budget: Budget
    allow_list: AllowList
    storages: dict[Record, Any] = field(default_factory=dict)  # each is parsed once

    def named(self, module: Any, name: Any) -> Named:
        if not (isinstance(module, str) and isinstance(name, str)):
            raise TypeError("a pickle names a class by something other than text")
        if len(module) + len(name) > MAX_KEY:
            raise over_limit(f"{MAX_KEY} characters in a name")
        self.budget.spend(size=len(module) + len(name))
        if module == "__builtin__":
            module, name = "builtins", _PYTHON_2.get(name, name)
        self.allow_list.note(full := f"{module}.{name}")
        return Named(full)


def unpickle(
    stream: io.BytesIO, reading: Reading, find_storage: Callable[[Any], Any] | None = None
) -> Any:
    return _PickleMachine(reading, find_storage).run(stream)


def dtype_of(name: str) -> torch.dtype:
    """The dtype of a tensor, from the name that a pickle gives for it or for its storage."""
    if dtype := TORCH_DTYPES.get(name) or _STORAGE_DTYPES.get(name):
        return dtype
    if not (name in _ALL_DTYPES or name.endswith("Storage")):
        raise TypeError("a tensor has no dtype")
    raise Refusal(
        f"holds a tensor of {name}, a dtype that is not read. Load it with torch, and save that "
        "tensor dequantized or as bytes."
    )


class _PickleMachine:
    def __init__(self, reading: Reading, find_storage: Callable[[Any], Any] | None) -> None:
        self._reading, self._find_storage = reading, find_storage
        self._stack: list[Any] = []
        self._marks: list[int] = []
        self._memo: dict[int, Any] = {}
        self._inner_tuples: dict[int, int] = {}

    def run(self, stream: io.BytesIO) -> Any:
        budget, stack, memo = self._reading.budget, self._stack, self._memo
        for opcode, argument, _ in pickletools.genops(stream):
            budget.spend(1)
            name, value = opcode.name, argument
            if name in ("BINPUT", "LONG_BINPUT", "MEMOIZE"):
                memo[len(memo) if value is None else value] = stack[-1]
            elif name in ("BINGET", "LONG_BINGET"):
                stack.append(memo[value])  # type: ignore[index]
            elif name in _LITERALS:
                if isinstance(value, int) and value.bit_length() > MAX_INTEGER_BITS:
                    raise over_limit(f"{MAX_INTEGER_BITS} bits in an integer")
                stack.append(value)
            elif name in _CONSTANTS:
                stack.append(_CONSTANTS[name])
            elif name not in ("PROTO", "FRAME", "STOP"):
                self._execute(name, value)
        return stack.pop()

    def _execute(self, instruction: str, argument: Any) -> None:
        push = self._stack.append
        match instruction:
            case "MARK":
                self._marks.append(len(self._stack))
            case "EMPTY_DICT":
                push({})
            case "EMPTY_LIST":
                push([])
            case "EMPTY_SET":
                push(Record("builtins.set", ()))
            case "FROZENSET":
                push(Record("builtins.frozenset", (self._take(),)))
            case "BYTEARRAY8":
                push(Record("builtins.bytearray", (bytes(argument),)))
            case "TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3":
                push(self._tuple(self._take(int(instruction[5:] or 0))))
            case "APPEND" | "APPENDS" | "ADDITEMS":
                items = self._take(1 if instruction == "APPEND" else 0)
                self._container(list).extend(items)
            case "SETITEM" | "SETITEMS":
                items = self._take(2 if instruction == "SETITEM" else 0)
                self._container(dict).update(zip(map(_key, items[::2]), items[1::2], strict=True))
            case "POP" | "POP_MARK":
                self._take(1 if instruction == "POP" else 0)
            case "GLOBAL" | "STACK_GLOBAL":
                push(self._reading.named(*(argument.split(" ", 1) if argument else self._take(2))))
            case "REDUCE" | "NEWOBJ":
                push(self._call(*self._take(2)))
            case "NEWOBJ_EX":
                function, args, keywords = self._take(3)
                push(self._call(function, (*args, keywords)))
            case "BUILD":
                (state,) = self._take(1)
                if not isinstance(self._stack[-1], dict):  # a state dict's is its `_metadata`
                    self._record().state = state
            case "BINPERSID" if self._find_storage:
                push(self._find_storage(*self._take(1)))
            case _:
                if instruction == "INST":
                    self._reading.named(*argument.split(" ", 1))
                raise ValueError(f"torch.save does not write the pickle instruction {instruction}")

    def _take(self, count: int = 0) -> list[Any]:
        """Pop `count` items, or by default all since the last mark."""
        start = len(self._stack) - count if count else self._marks.pop()
        if start < 0:
            raise ValueError("a pickle takes more than it gave")
        taken = self._stack[start:]
        del self._stack[start:]
        return taken

    def _tuple(self, items: list[Any]) -> tuple[Any, ...]:
        """Build a tuple and bound its nesting, since hashing one recurses with no limit."""
        made, counts = tuple(items), self._inner_tuples
        inner = sum(1 + counts.get(id(item), 0) for item in items if isinstance(item, tuple))
        if inner > MAX_INNER_TUPLES:
            raise over_limit(f"{MAX_INNER_TUPLES:,} tuples nested in one")
        if inner or id(made) in counts:
            counts[id(made)] = inner
        return made

    def _record(self) -> Record:
        if not isinstance(top := self._stack[-1], Record):
            raise TypeError("a pickle fills something that is no object")
        return top

    def _container(self, kind: type) -> Any:
        if isinstance(self._stack[-1], kind):
            return self._stack[-1]
        record = self._record()
        record.items = kind() if record.items is None else record.items
        return record.items

    def _call(self, function: Any, args: Any) -> Any:
        if isinstance(function, Record) and isinstance(args, tuple):  # as a partial is called
            return Record(function.name, (function, *args))
        if not (isinstance(function, Named) and isinstance(args, tuple)):
            raise TypeError("a pickle calls something that it has not named")
        match function.name, args:
            case name, () | (Named() | None,) if name in _DICTS:
                return {}
            case "builtins.getattr", (Named(owner), attribute):
                return self._reading.named(owner, attribute)
            case "builtins.getattr", _:
                raise Refusal("takes an attribute of an object, by 'builtins.getattr'.")
            case "_codecs.encode", (str(text), "latin1"):
                self._reading.budget.spend(size=len(text))
                return text.encode("latin1")
            case "builtins.bytes", () | (bytes(),):
                return args[0] if args else b""
            case "torch.Size", (tuple(sizes),):
                return sizes
        return Record(function.name, args)


def _key(key: Any) -> Any:
    """Check a dict key. Long integers are refused: they can be chosen to share one hash."""
    parts = key if isinstance(key, tuple) and len(key) <= 16 else (key,)
    for part in parts:
        if isinstance(part, tuple | list | dict) or (isinstance(part, int) and abs(part) >> 64):
            raise over_limit("16 scalars of 64 bits in a dict's key")
    return key
