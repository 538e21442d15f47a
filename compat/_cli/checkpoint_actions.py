"""The actions of `compat checkpoint`. Each returns its result as JSON and as text."""

import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from compat._checkpoint import hashing
from compat._checkpoint.io import portable, safetensors_files
from compat._checkpoint.io.entries import is_tensor, under
from compat._checkpoint.io.extra_state import is_extra_state, module_of
from compat._checkpoint.io.opening import Opened, open_checkpoint
from compat._checkpoint.io.published import UnreadQdata, refuse_unread
from compat._checkpoint.io.safetensors_files import Progress
from compat._quant.fnuz import count_rounded, in_variant
from compat._quant.tensor import Quantized
from compat._te.fp8_state import Fp8State, rescaled
from compat._utils.atomic import replacing_file, written_path
from compat._utils.errors import InvalidValue, some
from compat._utils.lazy import Lazy

_ASSUMES_OCP = (
    "Its FP8 is taken to be OCP, since it does not say. If an MI300 wrote it, pass --from fnuz."
)


class Result(NamedTuple):
    document: dict[str, Any]
    lines: list[str]


class Source(NamedTuple):
    path: Path
    fnuz: bool | None
    allow: list[str]
    prefix: str

    def open(self) -> Opened:
        return self.part_of(open_checkpoint(self.path, self.fnuz, self.allow))

    def part_of(self, opened: Opened) -> Opened:
        entries = under(opened.entries, self.prefix)
        if self.prefix and not entries:
            tops = dict.fromkeys(key.partition(".")[0] for key in opened.entries)
            raise InvalidValue(f"{self.path} has nothing under {self.prefix!r}, only {some(tops)}.")
        return opened._replace(entries=entries)

    def open_to_write(self, destination: Path) -> Opened:
        opened = self.open()
        refuse_unread(opened.entries)
        with suppress(OSError):  # it does not exist, or the write will say what is wrong
            target = written_path(destination).stat()
            if any(os.path.samestat(target, file.stat()) for file in opened.files):
                raise InvalidValue(f"{destination} is what is being read. Name a new file.")
        return opened


def inspect(source: Source) -> Result:
    opened = source.open()
    tensors, states, values = {}, {}, []
    for key, entry in opened.entries.items():
        if is_tensor(entry):
            unread = "codes that are not read" if isinstance(entry, UnreadQdata) else None
            tensors[key] = {
                "shape": list(entry.shape),
                "dtype": str(entry.dtype).removeprefix("torch."),
                "quantized": str(entry.format) if isinstance(entry, Quantized) else unread,
                "bytes": entry.nbytes,
            }
        elif isinstance(entry, Fp8State):
            states[module_of(key)] = {
                "recipe": entry.recipe["name"],
                "amax_history_len": entry.history_len or None,
                "fnuz": entry.fnuz,
            }
        else:
            values.append(key)
    size = sum(tensor["bytes"] for tensor in tensors.values())
    rows = [
        (key, f"{tensor['dtype']} {tensor['shape']}  {tensor['quantized'] or ''}")
        for key, tensor in tensors.items()
    ]
    for name, state in states.items():
        history = f", history of {n}" if (n := state["amax_history_len"]) else ""
        rows.append((name or "(the model)", f"{state['recipe']}{history}"))
    rows += [(key, "a plain value") for key in values]
    width = min(max((len(key) for key, _ in rows), default=0), 80)
    lines = [f"{key:{width}}  {text}".rstrip() for key, text in rows]
    lines.append(
        f"{opened.container}: {len(tensors)} tensors of {size:,} bytes, {len(states)} FP8 states, "
        f"{len(values)} other values."
    )
    document = {"format": opened.container, "tensors": tensors, "fp8": states, "values": values}
    return _result(opened, document, lines)


def convert(source: Source, destination: Path, fnuz: bool | None, progress: Progress) -> Result:
    opened = source.open_to_write(destination)
    if fnuz is not None and opened.assumes_ocp:
        raise InvalidValue(f"{source.path} does not say which FP8 variant it has. Pass --from.")
    entries = opened.entries
    converted = {key: _in_variant(entry, fnuz) for key, entry in entries.items()}
    changed = [key for key, entry in entries.items() if converted[key] is not entry]
    quantized = [key for key in changed if isinstance(entries[key], Quantized)]
    rounded = {key: count for key in quantized if (count := count_rounded(entries[key]))}
    with replacing_file(destination) as file, ThreadPoolExecutor(1) as writer:
        portable.write(file, converted, progress, writer)
    lines = [f"Wrote {len(entries)} entries to {destination}."]
    if changed:
        total = sum(rounded.values())
        lines.append(f"{len(changed)} changed FP8 variant, and {total:,} elements were rounded.")
    document = {"destination": str(destination), "changed_flavour": changed, "rounded": rounded}
    return _result(opened, document, lines)


def strip(source: Source, destination: Path, progress: Progress) -> Result:
    opened = source.open_to_write(destination)
    tensors = {
        key: Lazy(entry.shape, entry.dtype, entry.read)
        for key, entry in opened.entries.items()
        if is_tensor(entry) and not is_extra_state(key)
    }
    with replacing_file(destination) as file, ThreadPoolExecutor(1) as writer:
        safetensors_files.write(file, tensors, progress=progress, executor=writer)
    dequantized = [key for key in tensors if isinstance(opened.entries[key], Quantized)]
    removed = [key for key in opened.entries if key not in tensors]
    line = (
        f"Wrote {destination}, with {len(dequantized)} tensors dequantized and "
        f"{len(removed)} other entries left out."
    )
    document = {"destination": str(destination), "dequantized": dequantized, "removed": removed}
    return _result(opened, document, [line])


def hash_values(source: Source, other: Path | None, progress: Progress) -> Result:
    """Hash one checkpoint, or compare two. If only one has the prefix, the other counts whole."""
    wholes = [open_checkpoint(source.path, source.fnuz, source.allow)]
    wholes += [open_checkpoint(other, None, source.allow)] if other else []
    has_part = [bool(under(whole.entries, source.prefix)) for whole in wholes]
    opened, *others = (
        whole if any(has_part) and not has else source.part_of(whole)
        for whole, has in zip(wholes, has_part, strict=True)
    )
    for part in (opened, *others):
        refuse_unread(part.entries)
    ours = hashing.digests(opened.entries, progress)
    by_kind = {kind: hashing.combined(digests) for kind, digests in ours.items()}
    document: dict[str, Any] = {"hash": hashing.combined(by_kind), **by_kind}
    lines = [f"{digest}  {name}" for name, digest in document.items()]
    for second in others:
        theirs = hashing.digests(second.entries, progress)
        document["differences"] = different = [
            key
            for kind in ours
            for key in ours[kind] | theirs[kind]
            if ours[kind].get(key) != theirs[kind].get(key)
        ]
        lines += [f"differs: {key}" for key in different] or ["The two hold the same values."]
    return _result(opened, document, lines)


def _result(opened: Opened, document: dict[str, Any], lines: list[str]) -> Result:
    is_assumed = opened.assumes_ocp
    return Result(document | {"assumes_ocp": is_assumed}, lines + [_ASSUMES_OCP] * is_assumed)


def _in_variant(entry: Any, fnuz: bool | None) -> Any:
    if fnuz is not None and isinstance(entry, Quantized):
        return in_variant(entry, fnuz)
    return rescaled(entry, fnuz) if fnuz is not None and isinstance(entry, Fp8State) else entry
