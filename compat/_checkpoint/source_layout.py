"""Remembers the layout of the checkpoint that a transformers model came from, to save in it."""

import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor, nn

from compat._checkpoint.hub_layout import by_model_keys
from compat._checkpoint.io.encoding import Scales
from compat._checkpoint.io.entries import Entries, is_tensor
from compat._checkpoint.io.layouts import Spec
from compat._checkpoint.io.opening import Opened, open_checkpoint
from compat._checkpoint.io.published import Published, leaf_of, scales_activations
from compat._checkpoint.io.quantization_config import Configs
from compat._checkpoint.keys import is_adapter
from compat._checkpoint.source_weights import (
    SOURCE_WEIGHTS,
    Matrix,
    SourceTensor,
    SourceWeight,
    plain_tensor,
    quantized_tensors,
)
from compat._te.weights import dequantize_to_cpu
from compat._utils.distributed import local_shard
from compat._utils.errors import Error, some
from compat._utils.lazy import Lazy
from compat._utils.modules import is_quantized_weight

State = dict[str, Tensor]


class Contents(NamedTuple):
    """What to save. Each group makes one of the model's tensors, and belongs in one shard."""

    groups: list[dict[str, Lazy]]
    is_quantized: bool
    keeps_dtypes: bool  # whether every plain tensor has the dtype that it had in the source
    new_layers: list[str]  # whose matrices the source lacks, such as a classifier's head


@dataclass(eq=False)
class SourceLayout:
    """Refers to no open file, so a model that has one can be copied and pickled."""

    configs: Configs = field(default_factory=Configs)
    tensors: dict[str, SourceTensor] = field(default_factory=dict)  # by the checkpoint's key
    weights: dict[str, SourceWeight] = field(default_factory=dict)  # by the model's key
    activation_scales: State = field(default_factory=dict)
    # What the model's class leaves out, such as a multi-token prediction layer, and its file.
    left_out: dict[str, tuple[int, ...]] = field(default_factory=dict)
    path: Path | None = None

    @classmethod
    def of(cls, model: nn.Module, opened: Opened) -> "SourceLayout":
        """Of a model that has just been loaded. Each module learns of its own weights."""
        entries = {key: entry for key, entry in opened.entries.items() if is_tensor(entry)}
        found, state = by_model_keys(model, entries), model.state_dict(keep_vars=True)
        self = cls(opened.configs(), path=opened.files[0].absolute())
        for key in found.notes.keys() - found.sources.keys():
            if scales_activations(key):
                self.activation_scales[key] = entries[key].read()
            else:
                self.left_out[key] = entries[key].shape
        sources = {key: keys for key, keys in found.sources.items() if key in state}
        holders = {source: state[key] for key, keys in sources.items() for source in keys}
        for key in entries.keys() - self.activation_scales.keys() - self.left_out.keys():
            is_unexpected = key in found.entries and key not in sources
            self.tensors[key] = self._source_tensor(
                key, entries[key], holders.get(key), is_unexpected
            )
        for key, keys in sources.items():
            if keys and (entry := found.entries[key]).shape == state[key].shape:
                tensors = [self.tensors[source] for source in keys]
                weight = SourceWeight(entry.shape, tensors, getattr(entry, "is_flipped", False))
                path, _, name = key.rpartition(".")
                self.weights[key] = weight
                vars(model.get_submodule(path)).setdefault(SOURCE_WEIGHTS, {})[name] = weight
        return self

    def contents(self, state: State, revert: Callable[[State], State]) -> Contents:
        """The state in this layout if that holds it exactly, and otherwise as plain values.

        `revert` gives the checkpoint's tensors for those of the model's that are not known here.
        """
        groups: list[list[list[Matrix]]] = []
        others, new = {}, {}
        for key, tensor in state.items():
            if (weight := self.weights.get(key)) and weight.shape == tensor.shape:
                groups.append(list(weight.by_source(tensor)))
            else:
                others[key] = tensor
        resized = []
        for key, tensor in revert(others).items():
            if (source := self.tensors.get(key)) and source.spec.shape == tensor.shape:
                groups.append(list(SourceWeight(source.spec.shape, [source]).by_source(tensor)))
            else:
                new[key] = _plain(tensor)
                resized += [key] if source and source.form else []
        quantized = [matrices for group in groups for matrices in group if matrices[0].source.form]
        unstorable = (m[0].source.key for m in quantized if not all(map(Matrix.is_storable, m)))
        changed = next(chain(resized, unstorable), None)
        if changed and any(map(is_quantized_weight, state.values())):
            _warn_of_expanding(changed)
        is_quantized = bool(quantized) and not changed
        written: list[dict[str, Lazy]] = []
        keeps_dtypes = True
        for group in groups:
            tensors: dict[str, Lazy] = {}
            written.append(tensors)
            for matrices in group:
                if (source := matrices[0].source).form and is_quantized:
                    tensors |= quantized_tensors(matrices)
                else:
                    tensors[source.key] = plain_tensor(matrices)
                    keeps_dtypes &= tensors[source.key].dtype == source.spec.dtype
        if is_quantized:
            written.append({key: Lazy.of(scale) for key, scale in self.activation_scales.items()})
        written += [_copied(key, entry, is_quantized) for key, entry in self._reopened().items()]
        new_layers = [
            key.removesuffix(".weight")
            for key, tensor in new.items()
            if key.endswith(".weight") and len(tensor.shape) == 2
            if not (key in self.tensors or is_adapter(key))
        ]
        written += [{key: tensor} for key, tensor in new.items()]
        return Contents(written, is_quantized, keeps_dtypes, new_layers)

    def _source_tensor(
        self, key: str, entry: Any, holder: Tensor | None, is_unexpected: bool
    ) -> SourceTensor:
        source = SourceTensor(key, Spec(entry.shape, entry.dtype))
        if isinstance(entry, Published):
            source.form = entry.form
            is_packed = holder is not None and is_quantized_weight(local_shard(holder))
            if not (is_packed or is_unexpected):
                source.scales = _scales_of(key, entry)
        elif holder is not None and holder.dtype != entry.dtype:
            # Such as a router's FP32 bias. A whole model that was loaded narrower is saved so.
            is_exception = len(entry.shape) < 2 or self.configs.dtype not in (None, entry.dtype)
            if is_exception and holder.itemsize <= entry.dtype.itemsize and len(entry.shape) < 3:
                source.original = entry.read()
        return source

    def _reopened(self) -> Entries:
        """What the model leaves out, if the source still has it."""
        entries: Mapping[str, Any] = {}
        if self.left_out and self.path:
            # A save over the source may have replaced its index with a single file, or the reverse.
            path = self.path if self.path.exists() else self.path.parent
            with suppress(Error):
                entries = open_checkpoint(path, None, ()).entries
        shapes = {key: entry.shape for key, entry in entries.items() if is_tensor(entry)}
        if lost := sorted(key for key, shape in self.left_out.items() if shapes.get(key) != shape):
            warnings.warn(
                f"save_pretrained leaves out {some(lost, 2)}: the model does not use them, and "
                f"{self.path} no longer has them. If a server needs them, as for multi-token "
                "prediction, put the source checkpoint back there and save again.",
                stacklevel=1,
            )
            return {}
        return {key: entries[key] for key in sorted(self.left_out)}


def _scales_of(key: str, entry: Published) -> list[Scales]:
    form, keys = entry.form, entry.form.layout.keys(leaf_of(key))
    grids = entry.stored[keys["scales"]].read().reshape(form.matrix_count, *form.grid)
    single = (
        entry.stored[keys["global_scale"]].read().reshape(()) if "global_scale" in keys else None
    )
    return [Scales(grid, single) for grid in grids]


def _plain(tensor: Tensor) -> Lazy:
    if is_quantized_weight(tensor):
        return Lazy(tuple(tensor.shape), tensor.dtype, partial(dequantize_to_cpu, tensor))
    return Lazy.of(tensor)


def _copied(key: str, entry: Any, is_quantized: bool) -> dict[str, Lazy]:
    if isinstance(entry, Published) and is_quantized:
        module = key.removesuffix(leaf_of(key))
        return {module + name: part for name, part in entry.stored.items()}
    return {key: Lazy(entry.shape, entry.dtype, entry.read)}


def _warn_of_expanding(changed: str) -> None:
    warnings.warn(
        "save_pretrained writes the whole model dequantized, which takes 2 to 4 times the space: "
        f"{changed!r} has changed, and the source's quantized layout would round it. To keep that "
        "layout, train adapters only, and save them apart or merge them with "
        "compat.merge_lora(model, requantize=True).",
        stacklevel=1,
    )
