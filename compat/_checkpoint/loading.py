"""`load_checkpoint`: everything is matched, checked and read once before the model is touched."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from compat._checkpoint import flavours, module_state, weights
from compat._checkpoint.files.entries import Entries, is_tensor, under, with_tensors_read
from compat._checkpoint.files.extra_state import is_extra_state, module_of
from compat._checkpoint.files.opening import Opened, PathLike, lacks_flavour, open_checkpoint
from compat._checkpoint.fp8_state import Fp8State
from compat._checkpoint.matching import find_prefix, some
from compat._checkpoint.model_entries import TeModule, model_entries
from compat._checkpoint.quantized import Quantized
from compat._checkpoint.te_tensors import gpu_uses_fnuz, members_of
from compat._errors import InvalidValue, Unsupported
from compat._modules import base_modules, without_wrappers


@dataclass(frozen=True)
class LoadReport:
    prefix: str  # where the model was found in a nested state
    converted: dict[str, str] = field(default_factory=dict)  # by key, what became of it
    rounded: dict[str, int] = field(default_factory=dict)  # elements, from FNUZ to OCP
    missing: list[str] = field(default_factory=list)
    unexpected: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        by_change = defaultdict(list)
        for key, change in self.converted.items():
            by_change[change].append(key)
        by_change |= {"missing": self.missing, "unexpected": self.unexpected}
        lines = [f"{change}: {some(keys, 3)}" for change, keys in by_change.items() if keys]
        if self.rounded:
            lines.append(f"{sum(self.rounded.values()):,} elements rounded")
        return "\n".join(lines) or "Loaded as it was saved."


def load_checkpoint(
    model: nn.Module,
    path: PathLike,
    *,
    strict: bool = True,
    prefix: str | None = None,
    fnuz: bool | None = None,
    allow: str | Iterable[str] = (),
) -> LoadReport:
    """Restore a portable or a raw checkpoint into TE's modules, or into torch's with the same keys.

    `prefix` is the model's key in a nested state, if it cannot be told from the model's own keys.
    `fnuz` and `allow` are those of `read_checkpoint`.
    """
    load = ModelLoad(model, open_checkpoint(path, fnuz, allow), strict, prefix)
    load.apply()
    return load.report


class ModelLoad:
    def __init__(self, model: nn.Module, opened: Opened, strict: bool, prefix: str | None) -> None:
        self._model, self._own = model, model_entries(model)
        entries = {without_wrappers(key): entry for key, entry in opened.entries.items()}
        self.report = LoadReport(find_prefix(self._own, entries, prefix, "prefix"))
        self._entries: Entries = under(entries, self.report.prefix)
        self._steps: list[Callable[[], object]] = []
        self._match(strict)
        self._check_tensors()
        self._check_flavour()
        self._plan_tensors()
        self._plan_extra_states()

    def apply(self) -> None:
        for step in self._steps:
            step()

    def _pairs(self) -> dict[str, tuple[Tensor, Any]]:
        return {
            key: (own, self._entries[key])
            for key, own in self._own.items()
            if key in self._entries and not is_extra_state(key)
        }

    def _match(self, strict: bool) -> None:
        """TE's extra states, its empty biases and the second of a tied pair need no match."""
        report, loaded = self.report, {id(own) for own, _ in self._pairs().values()}
        for key, own in self._own.items():
            is_real = not (own is None or isinstance(own, TeModule) or _is_empty(own))
            if key not in self._entries and is_real and id(own) not in loaded:
                report.missing.append(key)
        for key, entry in self._entries.items():
            is_te = isinstance(self._own.get(key), TeModule)
            if isinstance(entry, Fp8State):
                if entry.tensors and not is_te:
                    report.converted[key] = "delayed scales left out: no TE module takes them"
            elif (is_te or key not in self._own) and not _is_empty(entry):
                report.unexpected.append(key)
        found = {"lacks": report.missing, "has no place in the model for": report.unexpected}
        problems = " and ".join(f"{text} {some(keys)}" for text, keys in found.items() if keys)
        if problems and (strict or not loaded):
            remedy = "strict=False to load the rest" if loaded else "`prefix`"
            raise InvalidValue(
                f"The checkpoint {problems}. Build the model as it was saved, or pass {remedy}."
            )

    def _check_tensors(self) -> None:
        held = [*self._model.parameters(), *self._model.buffers()]
        identities = set(map(id, held))
        has_groups = any(members_of(each) is not None for each in held)
        for key, (own, entry) in self._pairs().items():
            if id(own) not in identities and not (has_groups and key[-1].isdigit()):
                raise Unsupported(
                    f"A state-dict hook computes {key!r}, so it cannot be written in place. Pass "
                    "read_checkpoint(path).tensors to the model's load_state_dict instead."
                )
            if own.is_meta:
                raise InvalidValue(f"{key!r} is on the meta device. Call model.to_empty() first.")
            shape = entry.shape if is_tensor(entry) else "no tensor"
            if shape != tuple(own.shape):
                raise InvalidValue(
                    f"{key!r} is {shape} in the checkpoint and {tuple(own.shape)} in the model. "
                    "Build the model as it was saved."
                )

    def _check_flavour(self) -> None:
        unsure = [
            key for key, each in self._entries.items() if key in self._own and lacks_flavour(each)
        ]
        if unsure and gpu_uses_fnuz():
            raise InvalidValue(
                f"The checkpoint does not say which flavour of FP8 {some(unsure, 1)} has, and the "
                "wrong one halves or doubles it. Pass fnuz=True if an MI300 wrote it, else False."
            )

    def _plan_tensors(self) -> None:
        first_keys: dict[int, str] = {}
        for key, (own, entry) in self._pairs().items():
            if (first := first_keys.setdefault(id(own), key)) != key:
                _check_tied(first, self._entries[first], key, entry)
                continue
            for part in entry.parts if isinstance(entry, Quantized) else [entry]:
                part.read()  # which verifies it
            source = weights.fitted(entry, own)
            if change := weights.conversion(entry, own):
                self.report.converted[key] = change
            if source is not entry and (count := flavours.count_rounded(entry)):
                self.report.rounded[key] = count
            self._steps.append(partial(weights.write, own, source))

    def _plan_extra_states(self) -> None:
        modules, written = (
            base_modules(self._model),
            {key.rpartition(".")[0] for key in self._pairs()},
        )
        for key, own in self._own.items():
            entry, name = self._entries.get(key), module_of(key)
            if isinstance(own, TeModule):
                saved = entry if isinstance(entry, Fp8State) else None
                if saved is None and name not in written:
                    continue
                state, note = module_state.plan_restoration(own.module, saved, name)
                if note:
                    self.report.converted[key] = note
                if state:
                    self._steps.append(partial(module_state.restore, own.module, state))
                self._steps.append(
                    partial(module_state.follow_new_weights, own.module, bool(state))
                )
            elif is_extra_state(key) and entry is not None and not isinstance(entry, Fp8State):
                # First, since only another library's code can still refuse what it is given.
                value = with_tensors_read(entry)
                self._steps.insert(0, partial(modules[name].set_extra_state, value))


def _is_empty(value: Any) -> bool:
    return (is_tensor(value) or isinstance(value, Tensor)) and not math.prod(value.shape)


def _check_tied(first_key: str, first: Any, key: str, entry: Any) -> None:
    if first.identity is not None and first.identity == entry.identity:
        return
    if not torch.allclose(first.read().double(), entry.read().double(), 0, 0, equal_nan=True):
        raise InvalidValue(
            f"{first_key!r} and {key!r} are one tensor in the model, and differ in the checkpoint. "
            "Untie them."
        )
