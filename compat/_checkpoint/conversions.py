"""transformers' conversion mapping, applied to entries that are still unread.

The mapping says which keys make which tensor, and its operations make it: on the meta device first,
to check the shapes, and then as each is read. Experts that are only stacked are read one at a time.
"""

import copy
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from compat._checkpoint.io.entries import Entries
from compat._checkpoint.io.published import refuse_unread, scales_activations
from compat._quant.stacks import Stack
from compat._quant.tensor import Quantized
from compat._registry.symbols import resolve
from compat._utils.errors import InvalidValue, Unsupported, some
from compat._utils.lazy import Lazy

_RENAME = "transformers.core_model_loading.rename_source_key"
_MAPPING = "transformers.conversion_mapping.get_model_conversion_mapping"
# Conversions that only put whole rows after each other, as operations and their dimensions.
_STACK = [("MergeModulelist", 0)]
_STACK_GATE_AND_UP = [*_STACK, ("Concatenate", 1)]
_GET_ALL = "Pass the folder with all the shards, and build the model as it was saved."


class ByModelKeys(NamedTuple):
    entries: Entries  # by the model's keys, and then any unexpected
    notes: dict[str, str]  # by key, what became of it
    # The checkpoint's keys that make each of the model's: one that is the same tensor, or each
    # expert's in turn, gate before up. Empty if another conversion makes it.
    sources: dict[str, list[str]]


class Source(NamedTuple):
    key: str
    entry: Any
    pattern: str | None  # of the converter that takes it, unless it is only renamed


class Conversions:
    """What `from_pretrained` would do for one model. transformers 4 has no conversion mapping."""

    def __init__(self, model: Any, names: Mapping[str, list[str]]) -> None:
        self._model, self._names = model, names
        mapping = resolve(_MAPPING, None)
        self._transforms = mapping(model) if mapping else None
        converters = [t for t in self._transforms or () if hasattr(t, "operations")]
        self._converters = {pattern: c for c in converters for pattern in c.source_patterns}

    def group(self, saved: Entries) -> dict[str, list[Source]]:
        """The checkpoint's keys, in order, by the name of the first tensor that they make."""
        if self._transforms is None:
            return {key: [Source(key, entry, None)] for key, entry in saved.items()}
        transforms = copy.deepcopy(self._transforms)  # some remember the keys that they have seen
        renamings = [transform for transform in transforms if not hasattr(transform, "operations")]
        converters = [transform for transform in transforms if hasattr(transform, "operations")]
        rename, base = resolve(_RENAME), self._model.base_model_prefix
        groups = defaultdict(list)
        for key in sorted(saved, key=_natural_order):
            name, pattern = rename(key, renamings, converters, base, self._names)
            if name not in self._names and key in self._names:
                name, pattern = key, None
            groups[name].append(Source(key, saved[key], pattern))
        return groups

    def apply(self, groups: dict[str, list[Source]]) -> ByModelKeys:
        result = ByModelKeys({}, {}, {})
        unused = getattr(self._model, "_keys_to_ignore_on_load_unexpected", None) or ()
        for name in [name for name in groups if name not in self._names]:
            for key, entry, _ in groups[name]:
                if any(re.search(pattern, name) for pattern in unused):
                    result.notes[key] = "left out, as from_pretrained does"
                elif scales_activations(key):
                    result.notes[key] = "left out, since it is for quantizing activations"
                else:
                    result.entries[key] = entry
        refuse_unread(result.entries)  # or the weight that it stands for would be called missing
        for name in filter(self._names.__contains__, groups):
            self._add(result, name, groups[name])
        return result

    def _add(self, result: ByModelKeys, name: str, sources: list[Source]) -> None:
        entries, origins = self._entries(name, sources)
        for made, entry in entries.items():
            for key in self._names.get(made, [made]):
                result.entries[key], result.sources[key] = entry, origins
                if sources[0].pattern or made != sources[0].key:
                    result.notes[key] = _describe(sources, entry)

    def _entries(self, name: str, sources: list[Source]) -> tuple[Entries, list[str]]:
        """The tensors that one group makes, still unread, and their `ByModelKeys.sources`."""
        if plain := [source for source in sources if source.pattern is None]:
            if len(sources) > 1:
                raise InvalidValue(
                    f"The checkpoint holds {name!r} twice: as {plain[0].key!r}, and as "
                    f"{some([s.key for s in sources if s is not plain[0]], 2)}. Remove one."
                )
            return {name: plain[0].entry}, [plain[0].key]
        refuse_unread({source.key: source.entry for source in sources})
        target = _tensor(self._model, name)
        _check_numbers(name, sources, target.shape)
        sources = [source._replace(entry=in_dtype_of(target, source.entry)) for source in sources]
        likes = self._dry_run(name, sources)
        converter = self._converters[sources[0].pattern]
        # Some releases end with a step that only aligns the memory.
        operations = [
            op for op in converter.operations if type(op).__name__ != "Force16BytesAlignment"
        ]
        if experts := _by_expert(operations, converter.source_patterns, sources):
            stack = Stack.of_experts([[source.entry for source in expert] for expert in experts])
            return {name: stack}, [source.key for expert in experts for source in expert]
        if not operations and len(sources) == len(likes) == 1:
            return {name: sources[0].entry}, [sources[0].key]
        if _only_transposes(operations) and target.ndim == 3:
            stack = Stack.of(sources[0].entry)
            is_right = getattr(operations[0], "check_dims", False) and stack.shape == target.shape
            return {name: stack if is_right else stack.flipped()}, [sources[0].key]
        return {
            made: Lazy(tuple(like.shape), like.dtype, partial(self._read, name, sources, made))
            for made, like in likes.items()
        }, []

    def _dry_run(self, name: str, sources: list[Source]) -> dict[str, Tensor]:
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

    def _read(self, name: str, sources: list[Source], made: str) -> Tensor:
        return self._run(name, sources, lambda entry: entry.read())[made]

    def _run(
        self, name: str, sources: list[Source], read: Callable[[Any], Tensor]
    ) -> dict[str, Tensor]:
        converter = copy.deepcopy(self._converters[sources[0].pattern])
        for key, entry, pattern in sources:
            converter.add_tensor(name, key, pattern, partial(read, entry))
        made = converter.convert(name, model=self._model, config=self._model.config)
        made = made[0] if isinstance(made, tuple) else made  # 5.0 adds its errors
        return {key: value[0] if isinstance(value, list) else value for key, value in made.items()}


def _by_expert(
    operations: list[Any], patterns: list[str], sources: list[Source]
) -> list[tuple[Source, ...]] | None:
    """Each expert's matrices, if the conversion only stacks them."""
    steps = [(type(op).__name__, getattr(op, "dim", None)) for op in operations]
    lists = [[s for s in sources if s.pattern == name] for name in patterns]
    shapes = {source.entry.shape for source in sources}
    is_regular = len(lists) == len(steps) and all(lists) and [*map(len, shapes)] == [2]
    is_stacked = is_regular and steps in (_STACK, _STACK_GATE_AND_UP)
    return list(zip(*lists, strict=True)) if is_stacked else None


def _only_transposes(operations: list[Any]) -> bool:
    names = [type(op).__name__ for op in operations]
    return names == ["Transpose"] and {operations[0].dim0, operations[0].dim1} == {1, 2}


def _natural_order(key: str) -> list[str]:
    return re.sub(r"\d+", lambda number: number[0].zfill(20), key).split(".")


def _tensor(model: nn.Module, name: str) -> Tensor:
    path, _, leaf = name.rpartition(".")
    tensor: Tensor = getattr(model.get_submodule(path), leaf)
    return tensor


def _on_meta(entry: Any) -> Tensor:
    return torch.empty(entry.shape, dtype=entry.dtype, device="meta")


def _by_pattern(sources: list[Source]) -> Iterable[list[Source]]:
    lists = defaultdict(list)
    for source in sources:
        lists[source.pattern].append(source)
    return lists.values()


def _check_numbers(name: str, sources: list[Source], shape: torch.Size) -> None:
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


def _explain_failure(name: str, sources: list[Source], patterns: list[str]) -> None:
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


def _describe(sources: list[Source], made: Any) -> str:
    if sources[0].pattern is None:
        return "renamed from the hub's layout"
    formats = (source.entry.format for source in sources if isinstance(source.entry, Quantized))
    if (format := next(formats, None)) is None:
        return "converted from the hub's layout"
    if isinstance(made, Stack) and made.stored_format:
        return f"converted from the hub's layout, in {format}"
    return f"converted from the hub's layout; {format} dequantized"


def in_dtype_of(target: Tensor, entry: Any) -> Any:
    """Have a quantized entry dequantize to the model's dtype, so that it is rounded once."""
    is_cast = isinstance(entry, Quantized) and target.is_floating_point() and target.itemsize > 1
    return replace(entry, dtype=target.dtype) if is_cast else entry
