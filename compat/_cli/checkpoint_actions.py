"""What each action of `compat checkpoint` does, and says as JSON and as text."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from compat._checkpoint import hashing, rewriting
from compat._checkpoint.io.entries import is_tensor, under
from compat._checkpoint.io.extra_state import module_of
from compat._checkpoint.io.opening import Opened, open_checkpoint
from compat._checkpoint.io.published import UnreadCodes, refuse_unread
from compat._checkpoint.io.safetensors_files import Progress
from compat._quant.tensor import Quantized
from compat._te.fp8_state import Fp8State, history_len
from compat._utils.atomic import written_path
from compat._utils.errors import InvalidValue, some

_ASSUMED = (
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
    entries = opened.entries
    tensors = {key: _of_tensor(each) for key, each in entries.items() if is_tensor(each)}
    states = {module_of(k): _of_state(v) for k, v in entries.items() if isinstance(v, Fp8State)}
    values = [k for k, each in entries.items() if not (k in tensors or isinstance(each, Fp8State))]
    size = sum(each["bytes"] for each in tensors.values())
    rows = [
        (key, f"{each['dtype']} {each['shape']}  {each['quantized'] or ''}")
        for key, each in tensors.items()
    ]
    for name, each in states.items():
        history = f", history of {n}" if (n := each["amax_history_len"]) else ""
        rows.append((name or "(the model)", f"{each['recipe']}{history}"))
    rows += [(key, "a plain value") for key in values]
    width = min(max((len(key) for key, _ in rows), default=0), 80)
    lines = [f"{key:{width}}  {text}".rstrip() for key, text in rows]
    lines.append(
        f"{opened.format}: {len(tensors)} tensors of {size:,} bytes, {len(states)} FP8 states, "
        f"{len(values)} other values."
    )
    document = {"format": opened.format, "tensors": tensors, "fp8": states, "values": values}
    return _result(opened, document, lines)


def convert(source: Source, destination: Path, fnuz: bool | None, progress: Progress) -> Result:
    opened = source.open_to_write(destination)
    if fnuz is not None and opened.assumes_ocp:
        raise InvalidValue(f"{source.path} does not say which flavour of FP8 it has. Pass --from.")
    done = rewriting.convert(opened.entries, destination, fnuz, progress)
    lines = [f"Wrote {len(opened.entries)} entries to {destination}."]
    if changed := done["changed_flavour"]:
        rounded = sum(done["rounded"].values())
        lines.append(f"{len(changed)} changed flavour, and {rounded:,} elements were rounded.")
    return _result(opened, {"destination": str(destination)} | done, lines)


def strip(source: Source, destination: Path, progress: Progress) -> Result:
    opened = source.open_to_write(destination)
    done = rewriting.strip(opened.entries, destination, progress)
    line = (
        f"Wrote {destination}, with {len(done['dequantized'])} tensors dequantised and "
        f"{len(done['removed'])} other entries left out."
    )
    return _result(opened, {"destination": str(destination)} | done, [line])


def hash_values(source: Source, other: Path | None, progress: Progress) -> Result:
    """Of two checkpoints, one that has nothing under the prefix is taken whole."""
    wholes = [open_checkpoint(source.path, source.fnuz, source.allow)]
    wholes += [open_checkpoint(other, None, source.allow)] if other else []
    has_part = [bool(under(each.entries, source.prefix)) for each in wholes]
    opened, *others = (
        each if any(has_part) and not has else source.part_of(each)
        for each, has in zip(wholes, has_part, strict=True)
    )
    for part in (opened, *others):
        refuse_unread(part.entries)
    ours = hashing.digests(opened.entries, progress)
    by_kind = {kind: hashing.combined(each) for kind, each in ours.items()}
    document: dict[str, Any] = {"hash": hashing.combined(by_kind), **by_kind}
    lines = [f"{digest}  {name}" for name, digest in document.items()]
    for second in others:
        theirs = hashing.digests(second.entries, progress)
        document["differences"] = different = [
            key
            for kind in hashing.KINDS
            for key in ours[kind] | theirs[kind]
            if ours[kind].get(key) != theirs[kind].get(key)
        ]
        lines += [f"differs: {key}" for key in different] or ["The two hold the same values."]
    return _result(opened, document, lines)


def _result(opened: Opened, document: dict[str, Any], lines: list[str]) -> Result:
    is_assumed = opened.assumes_ocp
    return Result(document | {"assumes_ocp": is_assumed}, lines + [_ASSUMED] * is_assumed)


def _of_tensor(entry: Any) -> dict[str, Any]:
    unread = "codes that are not read" if isinstance(entry, UnreadCodes) else None
    return {
        "shape": list(entry.shape),
        "dtype": str(entry.dtype).removeprefix("torch."),
        "quantized": str(entry.format) if isinstance(entry, Quantized) else unread,
        "bytes": entry.nbytes,
    }


def _of_state(state: Fp8State) -> dict[str, Any]:
    return {
        "recipe": state.recipe["name"],
        "amax_history_len": history_len(state) or None,
        "fnuz": state.fnuz,
    }
