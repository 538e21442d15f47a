"""`load_checkpoint`: everything is matched, checked and read once before the model is touched."""

import math
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, takewhile
from typing import Any

import torch
from torch import Tensor, nn

from compat._checkpoint import hub_layout, load_checks, megatron
from compat._checkpoint.buffers import plan_buffers, restore_buffers
from compat._checkpoint.io.entries import Entries, is_tensor, nested, under, with_tensors_read
from compat._checkpoint.io.extra_state import KEY, is_extra_state, module_of
from compat._checkpoint.io.opening import Opened, PathLike, lacks_variant, open_checkpoint
from compat._checkpoint.io.published import match_model_layout
from compat._checkpoint.keys import TeModule, find_prefix, is_adapter, model_entries
from compat._checkpoint.load_checks import Pair, describe_overflow, overflow_warning
from compat._quant.fnuz import count_rounded
from compat._quant.stacks import Stack
from compat._quant.tensor import Quantized
from compat._te import fp8_state, weights
from compat._te.fp8_state import Fp8State
from compat._te.tensors import gpu_uses_fnuz, members_of
from compat._utils.errors import InvalidValue, Unsupported, some
from compat._utils.lazy import Lazy
from compat._utils.modules import unwrapped, without_wrappers


@dataclass(frozen=True)
class LoadReport:
    prefix: str  # where the model was found in a nested state
    ignored: list[str]  # the parts of that state beside it
    assumes_ocp: bool
    converted: dict[str, str] = field(default_factory=dict)  # by key, what became of it
    rounded: dict[str, int] = field(default_factory=dict)  # elements, from FNUZ to OCP
    missing: list[str] = field(default_factory=list)
    unexpected: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        model = repr(self.prefix) if self.prefix else "the model"
        by_change = defaultdict(list, {f"outside {model}, so ignored": self.ignored})
        for key, change in self.converted.items():
            by_change[change].append(key)
        by_change |= {"missing": self.missing, "unexpected": self.unexpected}
        lines = [f"{change}: {some(keys, 3)}" for change, keys in by_change.items() if keys]
        if self.rounded:
            lines.append(f"{sum(self.rounded.values()):,} elements rounded")
        if self.assumes_ocp:
            lines.append("FP8 taken to be OCP; pass fnuz=True if an MI300 wrote it")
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
    for message in load.warnings:
        warnings.warn(message, stacklevel=2)
    load.apply()
    return load.report


class ModelLoad:
    """A planned load. Building it runs every check, and only `apply` changes the model."""

    def __init__(self, model: nn.Module, opened: Opened, strict: bool, prefix: str | None) -> None:
        self._model = model = megatron.inner_model(model)
        self._targets = model_entries(model)
        entries = {without_wrappers(key): entry for key, entry in opened.entries.items()}
        tensors = {
            key: id(target) for key, target in self._targets.items() if not is_extra_state(key)
        }
        found = find_prefix(tensors, entries, prefix, "prefix")
        own, ignored, notes = under(entries, found), _keys_outside(found, entries), {}
        prefixes = [found, ""] if found and prefix is None else [found]
        if is_megatrons := megatron.is_sharded_for(model, entries):
            unstacked = megatron.unstack(model, entries, found and f"{found}.")
            own, ignored, notes = unstacked.entries, unstacked.ignored, unstacked.converted
        elif hub := hub_layout.convert(model, self._targets, entries, prefixes):
            found, own, notes = hub
            ignored = _keys_outside(found, entries)
        # Adapters anywhere in the file, even outside the prefix, were meant for some model.
        new_adapters = [] if any(map(is_adapter, entries)) else [*filter(is_adapter, self._targets)]
        for key in new_adapters:
            del self._targets[key]
            notes[key] = "in no base checkpoint, so left as it is"
        regrouped = self._regroup_extra_states(own)
        self._entries = saved = match_model_layout(regrouped, self._targets)
        self._pairs = {key: Pair(self._targets[key], saved[key]) for key in tensors if key in saved}
        self._is_raw = opened.container != "portable"
        unknown_variant = [key for key, entry in saved.items() if lacks_variant(entry)]
        self.report = LoadReport(found, ignored, bool(unknown_variant), notes)
        self.warnings: list[str] = []  # to be given before anything is written
        self._steps: list[Callable[[], object]] = []
        self._foreign_steps: list[Callable[[], object]] = []
        named = unwrapped(model).named_modules(remove_duplicate=False)
        self._modules = {without_wrappers(name): module for name, module in named}
        self._match(strict)
        self._check_tensors()
        if (keys := [key for key in unknown_variant if key in self._targets]) and gpu_uses_fnuz():
            raise InvalidValue(
                f"The checkpoint does not say which FP8 variant {some(keys, 1)} has, and the wrong "
                "one halves or doubles it. Pass fnuz=True if an MI300 wrote it, or else False."
            )
        self._plan_tensors()
        self._plan_extra_states()
        self._plan_buffers()
        is_from_te = any(isinstance(entry, Fp8State) for entry in saved.values())
        self.warnings += [
            *load_checks.skipped_hooks(self._modules),
            *load_checks.reversible_merge(self._modules, self._pairs),
            *load_checks.broken_ties(model, self._pairs),
            *load_checks.emptied_adapters(model, new_adapters),
            *load_checks.gamma_mismatch(self._modules, self._pairs, is_from_te),
            *megatron.optimizer_warning(target for target, _ in self._pairs.values()),
        ]
        if not is_megatrons:
            self.warnings += load_checks.shared_path_warning(
                self._modules.values(), opened.files[0]
            )

    def apply(self) -> None:
        # Another library's `set_extra_state` can still fail, so it runs before any write.
        for step in (*self._foreign_steps, *self._steps):
            step()

    def _regroup_extra_states(self, entries: Entries) -> Entries:
        """Nest again the dict-valued extra states that a distributed checkpoint flattens."""
        others: Entries = {}
        flattened: defaultdict[str, Entries] = defaultdict(dict)
        for key, entry in entries.items():
            module, found, subkey = f".{key}".partition(f".{KEY}.")
            owner = f"{module}.{KEY}"[1:]
            if found and owner in self._targets and not isinstance(self._targets[owner], TeModule):
                flattened[owner][subkey] = entry
            else:
                others[key] = entry
        return others | {owner: nested(parts) for owner, parts in flattened.items()}

    def _match(self, strict: bool) -> None:
        """Find missing and unexpected keys. TE's states, empty tensors and tied copies pass."""
        report, loaded = self.report, {id(target) for target, _ in self._pairs.values()}
        for key, target in self._targets.items():
            is_real = not (target is None or isinstance(target, TeModule) or _is_empty(target))
            if key not in self._entries and is_real and id(target) not in loaded:
                report.missing.append(key)
        for key, entry in self._entries.items():
            is_te = isinstance(self._targets.get(key), TeModule)
            if isinstance(entry, Fp8State):
                if entry.tensors and not is_te:
                    report.converted[key] = "delayed scales left out: no TE module takes them"
            elif entry is None and is_extra_state(key):
                continue
            elif (is_te or key not in self._targets) and not _is_empty(entry):
                report.unexpected.append(key)
        found = {"lacks": report.missing, "has no place in the model for": report.unexpected}
        problems = " and ".join(f"{text} {some(keys)}" for text, keys in found.items() if keys)
        if problems and (strict or not loaded):
            load_checks.refuse_untied(self._modules, report.missing)
            remedy = "strict=False to load the rest" if loaded else "`prefix`"
            raise InvalidValue(
                f"The checkpoint {problems}. Build the model as it was saved, or pass {remedy}."
            )

    def _check_tensors(self) -> None:
        tensors = [*self._model.parameters(), *self._model.buffers()]
        identities = set(map(id, tensors))
        has_groups = any(members_of(tensor) is not None for tensor in tensors)
        for key, (target, entry) in self._pairs.items():
            if id(target) not in identities and not (has_groups and key[-1].isdigit()):
                raise Unsupported(
                    f"A state-dict hook computes {key!r}, so it cannot be written in place. Pass "
                    "read_checkpoint(path).tensors to the model's load_state_dict instead."
                )
            dims = zip(target.shape, target.stride(), strict=True)
            if any(size > 1 and not stride for size, stride in dims):
                raise Unsupported(f"{key!r} is an expanded tensor in the model. Clone it first.")
            shape = entry.shape if is_tensor(entry) else "no tensor"
            if shape != tuple(target.shape):
                raise InvalidValue(
                    f"{key!r} is {shape} in the checkpoint and {tuple(target.shape)} in the model. "
                    "Build the model as it was saved."
                )

    def _plan_tensors(self) -> None:
        first_keys: dict[int, str] = {}
        overflows: dict[str, str] = {}
        for key, (target, entry) in self._pairs.items():
            if (first := first_keys.setdefault(id(target), key)) != key:
                _check_tied(first, self._entries[first], key, entry)
                continue
            share = _verified(weights.share_of(entry, target))
            if overflow := describe_overflow(share, target.dtype):
                overflows[key] = overflow
            source = weights.in_target_variant(entry, target)
            if change := overflow or weights.describe_conversion(entry, target):
                earlier = self.report.converted.get(key)
                self.report.converted[key] = f"{earlier}; {change}" if earlier else change
            if source is not entry and (count := count_rounded(entry)):
                self.report.rounded[key] = count
            self._steps.append(partial(weights.load_into, target, source, self._saved_scale(key)))
        self.warnings += overflow_warning(overflows)

    def _saved_scale(self, key: str) -> float | None:
        """The scale of an FP8 weight that our hooks saved dequantized."""
        module, dot, name = key.rpartition(".")
        state = self._entries.get(module + dot + KEY)
        return state.weight_scales.get(name) if isinstance(state, Fp8State) else None

    def _plan_extra_states(self) -> None:
        unrestored: dict[str, str] = {}
        written = {key.rpartition(".")[0] for key in self._pairs}
        for key, target in self._targets.items():
            entry, name = self._entries.get(key), module_of(key)
            if isinstance(target, TeModule):
                saved = entry if isinstance(entry, Fp8State) else None
                if saved is None and name not in written:
                    continue
                module = target.module
                state, note, is_lossy = fp8_state.plan_restoration(module, saved, name)
                if note:
                    self.report.converted[key] = note
                if note and is_lossy:
                    unrestored[key] = note
                if state:
                    self._steps.append(partial(fp8_state.restore, module, state))
                self._steps.append(partial(fp8_state.follow_new_weights, module, bool(state)))
            elif is_extra_state(key) and key in self._entries and not isinstance(entry, Fp8State):
                if self._is_raw and not (entry is None or is_tensor(entry)):
                    self.report.converted[key] = "read as plain data"
                value = with_tensors_read(entry)
                self._foreign_steps.append(partial(self._modules[name].set_extra_state, value))
        if unrestored:
            self.warnings.append(f"{some(unrestored, 3)}: {next(iter(unrestored.values()))}.")

    def _plan_buffers(self) -> None:
        restored, doubtful = plan_buffers(self._model)
        self._steps.append(partial(restore_buffers, self._model, restored))
        for buffer in restored:
            self.report.converted[buffer.key] = "in no checkpoint, so computed from the config"
        for buffer in doubtful:
            self.report.converted[buffer.key] = "in no checkpoint, and may be uninitialized"
        if doubtful:
            self.warnings.append(
                "No checkpoint holds the non-persistent buffers "
                f"{some([buffer.key for buffer in doubtful])}, and they may be uninitialized, as "
                "to_empty() leaves them. Compute them again, as the model's constructor does."
            )


def _verified(entry: Lazy | Quantized) -> Lazy | Quantized:
    """Read an entry to verify its checksum. A plain one is returned in memory, for reuse."""
    if isinstance(entry, Stack):
        for matrix in chain.from_iterable(entry.experts(range(entry.shape[0]))):
            _verified(matrix)
        return entry
    if isinstance(entry, Lazy):
        return Lazy.of(entry.read())
    for part in entry.parts:
        part.read()
    return entry


def _keys_outside(prefix: str, keys: Iterable[str]) -> list[str]:
    """The outermost keys that are not under the prefix."""
    path, found = prefix.split("."), {}
    for parts in (key.split(".") for key in keys if prefix and not key.startswith(f"{prefix}.")):
        shared = len([*takewhile(lambda pair: pair[0] == pair[1], zip(parts, path, strict=False))])
        found[".".join(parts[: shared + 1])] = True
    return list(found)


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
