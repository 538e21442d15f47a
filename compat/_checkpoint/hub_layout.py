"""Finds a transformers model's state in a checkpoint that has the hub's names and layout.

transformers' own conversion mapping says which keys make which tensor, and its operations make it:
on the meta device first, to check the shapes, and then one tensor at a time as each is read.
"""

import copy
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from compat._checkpoint.io.entries import Entries, is_tensor, under
from compat._checkpoint.io.published import BlockFp8, refuse_unread
from compat._checkpoint.keys import is_adapter, without_peft_wrappers
from compat._quant.tensor import Layout, Quantized, matrix_shape
from compat._registry.symbols import resolve
from compat._utils.distributed import is_fsdp_unit
from compat._utils.errors import InvalidValue, Unsupported, some
from compat._utils.lazy import Lazy
from compat._utils.modules import base_modules, unwrapped

_RENAME = "transformers.core_model_loading.rename_source_key"
_MAPPING = "transformers.conversion_mapping.get_model_conversion_mapping"
_PEFT_ORIGINALS = ("base_layer", "original_module")
# Conversions that only put whole rows after each other, as operations and their dimensions.
_STACK = [("MergeModulelist", 0)]
_STACK_GATE_AND_UP = [*_STACK, ("Concatenate", 1)]
_GET_ALL = "Pass the folder with all the shards, and build the model as it was saved."


class Converted(NamedTuple):
    prefix: str
    entries: Entries  # by the model's keys, and then any unexpected
    notes: dict[str, str]  # by key, what became of it


class _Source(NamedTuple):
    key: str
    entry: Any
    pattern: str | None  # of the converter that takes it, unless it is only renamed


def convert(
    model: nn.Module, targets: Mapping[str, Any], saved: Entries, prefixes: list[str]
) -> Converted | None:
    """The checkpoint by the model's keys, or None if converting fills no more of the model.

    The model's own keys match best under the first of `prefixes`, and the hub's may under another.
    """
    model = unwrapped(model)
    inner = model.get_base_model() if hasattr(type(model), "get_base_model") else model  # type: ignore[operator]
    if not hasattr(type(inner), "base_model_prefix"):
        return None
    if not (unfilled := _unfilled(targets, under(saved, prefixes[0]))):
        return None
    path = next(name for name, module in base_modules(model).items() if module is inner)
    # By the name in the plain model. PEFT's `modules_to_save` gives one name a second key.
    keys: defaultdict[str, list[str]] = defaultdict(list)
    for name, key in under({key: key for key in targets}, path).items():
        keys[without_peft_wrappers(name)].append(key)
    conversions = _Conversions(_as_built(inner), dict(keys))

    def gain(groups: dict[str, list[_Source]]) -> int:
        return sum(
            key in unfilled and (key != sources[0].key or sources[0].pattern is not None)
            for name, sources in groups.items()
            for key in keys.get(name, ())
        )

    by_prefix = {prefix: conversions.group(under(saved, prefix)) for prefix in prefixes}
    prefix, groups = max(by_prefix.items(), key=lambda item: gain(item[1]))
    if not gain(groups):
        return None

    result = Converted(prefix, {}, {})
    unused = getattr(inner, "_keys_to_ignore_on_load_unexpected", None) or ()
    for name, sources in groups.items():
        if name not in keys and any(re.search(pattern, name) for pattern in unused):
            note = "left out, as from_pretrained does"
            result.notes.update({source.key: note for source in sources})
        elif name not in keys:
            result.entries.update({source.key: source.entry for source in sources})
        else:
            for made, entry in conversions.entries(name, sources).items():
                for key in keys.get(made, [made]):
                    result.entries[key] = entry
                    if sources[0].pattern or made != sources[0].key:
                        result.notes[key] = _describe(sources, entry)
    return result


def _describe(sources: list[_Source], made: Any) -> str:
    if sources[0].pattern is None:
        return "renamed from the hub's layout"
    quantized = (source.entry for source in sources if isinstance(source.entry, Quantized))
    lost = next(quantized, None) if isinstance(made, Lazy) else None
    return "converted from the hub's layout" + (f"; {lost.format} dequantized" if lost else "")


def _unfilled(targets: Mapping[str, Any], saved: Entries) -> set[str]:
    """The keys of the base model's tensors that the checkpoint does not hold as they are."""
    tensors = {k: v for k, v in targets.items() if isinstance(v, Tensor) and not is_adapter(k)}
    filled = {
        id(tensor)
        for key, tensor in tensors.items()
        if is_tensor(saved.get(key)) and saved[key].shape == tuple(tensor.shape)
    }
    return {key for key, tensor in tensors.items() if id(tensor) not in filled}


def _as_built(module: nn.Module) -> Any:
    """A view of the module without wrappers. transformers takes FSDP2's classes for custom code."""
    module = unwrapped(module)
    if original := next((name for name in _PEFT_ORIGINALS if name in module._modules), None):
        return _as_built(module.get_submodule(original))
    built = type(module).__bases__[-1] if is_fsdp_unit(module) else type(module)
    view: Any = object.__new__(built)
    children = {k: _as_built(child) for k, child in module._modules.items() if child is not None}
    vars(view).update(vars(module), _modules=children)
    return view


class _Conversions:
    """What `from_pretrained` would do for one model. transformers 4 has no conversion mapping."""

    def __init__(self, model: Any, names: Mapping[str, object]) -> None:
        self._model, self._names = model, names
        mapping = resolve(_MAPPING, None)
        self._transforms = mapping(model) if mapping else None
        converters = [t for t in self._transforms or () if hasattr(t, "operations")]
        self._converters = {pattern: c for c in converters for pattern in c.source_patterns}

    def group(self, saved: Entries) -> dict[str, list[_Source]]:
        """The checkpoint's keys, in order, by the name of the first tensor that they make."""
        if self._transforms is None:
            return {key: [_Source(key, entry, None)] for key, entry in saved.items()}
        transforms = copy.deepcopy(self._transforms)  # some remember the keys that they have seen
        renamings = [transform for transform in transforms if not hasattr(transform, "operations")]
        converters = [transform for transform in transforms if hasattr(transform, "operations")]
        rename, base = resolve(_RENAME), self._model.base_model_prefix
        groups = defaultdict(list)
        for key in sorted(saved, key=_natural_order):
            name, pattern = rename(key, renamings, converters, base, self._names)
            if name not in self._names and key in self._names:
                name, pattern = key, None
            groups[name].append(_Source(key, saved[key], pattern))
        return groups

    def entries(self, name: str, sources: list[_Source]) -> Entries:
        """The tensors that one group makes, still unread."""
        if plain := [source for source in sources if source.pattern is None]:
            if len(sources) > 1:
                raise InvalidValue(
                    f"The checkpoint holds {name!r} twice: as {plain[0].key!r}, and as "
                    f"{some([s.key for s in sources if s is not plain[0]], 2)}. Remove one."
                )
            return {name: plain[0].entry}
        refuse_unread({source.key: source.entry for source in sources})
        target = _tensor(self._model, name)
        _check_numbers(name, sources, target.shape)
        likes = self._dry_run(name, sources)
        if weight := self._block_fp8(name, sources, likes):
            return {name: weight}

        def values(entry: Any) -> Tensor:
            # Dequantize to the model's dtype, to round once.
            is_cast = not isinstance(entry, Lazy) and target.dtype.itemsize > 1
            return entry.read(target.dtype) if is_cast else entry.read()  # type: ignore[no-any-return]

        return {
            made: Lazy(tuple(like.shape), like.dtype, self._reader(name, sources, values, made))
            for made, like in likes.items()
        }

    def _dry_run(self, name: str, sources: list[_Source]) -> dict[str, Tensor]:
        """The results on the meta device. Raises unless they fit the model."""
        keys = some([source.key for source in sources], 2)
        converter = self._converters[sources[0].pattern]
        try:
            likes = self._run(name, sources, _on_meta)
        except Exception as error:  # an operation may raise anything
            _explain_failure(name, sources, converter.source_patterns)
            raise Unsupported(
                f"transformers cannot make {name!r} from {keys} with {converter.operations} on the "
                f"meta device: {error}. Build the model as it was saved, or use from_pretrained."
            ) from error
        for made, like in likes.items():
            if made in self._names and like.shape != (shape := _tensor(self._model, made).shape):
                raise InvalidValue(
                    f"The checkpoint's {keys} make {made!r} {tuple(like.shape)}, which is "
                    f"{tuple(shape)} in the model. Build the model as it was saved."
                )
        return likes

    def _block_fp8(
        self, name: str, sources: list[_Source], likes: dict[str, Tensor]
    ) -> BlockFp8 | None:
        """Experts in block FP8 as one weight with the same qdata, if their blocks stay whole."""
        first, operations = sources[0].entry, self._converters[sources[0].pattern].operations
        steps = [(type(op).__name__, getattr(op, "dim", None)) for op in operations]
        if not (
            steps in (_STACK, _STACK_GATE_AND_UP)
            and all(isinstance(source.entry, BlockFp8) for source in sources)
            and all(source.entry.format == first.format for source in sources)
            and first.format.block
            and len(first.shape) == 2
            and first.shape[0] % first.format.block[0] == 0
        ):
            return None
        shape, format = tuple(likes[name].shape), first.format

        def stacked(part: str, shape: tuple[int, int], dtype: torch.dtype) -> Lazy:
            read = self._reader(name, sources, lambda e: getattr(e.layout, part).read(), name)
            return Lazy(shape, dtype, lambda: read().reshape(shape))

        qdata = stacked("qdata", matrix_shape(shape), torch.uint8)
        scales = stacked("scales", format.grid(*matrix_shape(shape)), torch.float32)
        return BlockFp8(shape, first.dtype, format, Layout(qdata, scales))

    def _reader(
        self, name: str, sources: list[_Source], read: Callable[[Any], Tensor], made: str
    ) -> Callable[[], Tensor]:
        return lambda: self._run(name, sources, read)[made]

    def _run(
        self, name: str, sources: list[_Source], read: Callable[[Any], Tensor]
    ) -> dict[str, Tensor]:
        converter = copy.deepcopy(self._converters[sources[0].pattern])
        for key, entry, pattern in sources:
            converter.add_tensor(name, key, pattern, partial(read, entry))
        made = converter.convert(name, model=self._model, config=self._model.config)
        made = made[0] if isinstance(made, tuple) else made  # 5.0 adds its errors
        return {key: value[0] if isinstance(value, list) else value for key, value in made.items()}


def _natural_order(key: str) -> list[str]:
    return re.sub(r"\d+", lambda number: number[0].zfill(20), key).split(".")


def _tensor(model: nn.Module, name: str) -> Tensor:
    path, _, leaf = name.rpartition(".")
    tensor: Tensor = getattr(model.get_submodule(path), leaf)
    return tensor


def _on_meta(entry: Any) -> Tensor:
    return torch.empty(entry.shape, dtype=entry.dtype, device="meta")


def _by_pattern(sources: list[_Source]) -> Iterable[list[_Source]]:
    lists = defaultdict(list)
    for source in sources:
        lists[source.pattern].append(source)
    return lists.values()


def _check_numbers(name: str, sources: list[_Source], shape: torch.Size) -> None:
    """Refuse a gap among the experts. transformers stacks them in order, whatever their numbers."""
    for alike in _by_pattern(sources):
        if len(keys := [source.key for source in alike]) < 2:
            continue
        start = os.path.commonprefix(keys).rstrip("0123456789")  # noqa: RUF071
        end = keys[0].removeprefix(start).lstrip("0123456789")
        is_stacked = len(shape) > len(alike[0].entry.shape)
        count, present = max(len(keys), shape[0] * is_stacked), set(keys)
        expected = (f"{start}{number}{end}" for number in range(count))
        if missing := [key for key in expected if key not in present]:
            raise InvalidValue(
                f"The checkpoint lacks {some(missing)}, for the model's {name!r}. {_GET_ALL}"
            )


def _explain_failure(name: str, sources: list[_Source], patterns: list[str]) -> None:
    """Raise if the checkpoint is why a conversion failed."""
    if absent := sorted(set(patterns) - {source.pattern for source in sources}):
        raise InvalidValue(
            f"The checkpoint lacks {some(absent)}, for the model's {name!r}. {_GET_ALL}"
        ) from None
    ((usual, _),) = Counter(source.entry.shape for source in sources).most_common(1)
    if len(sources) > 2 and (odd := [s for s in sources if s.entry.shape != usual]):
        raise InvalidValue(
            f"{odd[0].key!r} is {odd[0].entry.shape} in the checkpoint, and those that it is "
            f"stacked with are {usual}. Download or save the checkpoint again."
        ) from None
