"""Writes a checkpoint's entries in another form, with no model."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from compat._checkpoint.io import portable, safetensors_files
from compat._checkpoint.io.entries import Entries, is_tensor
from compat._checkpoint.io.extra_state import is_extra_state
from compat._checkpoint.io.safetensors_files import Progress
from compat._quant import fnuz as variants
from compat._quant.tensor import Quantized
from compat._te.fp8_state import Fp8State, rescaled
from compat._utils.atomic import replacing_file
from compat._utils.lazy import Lazy


def convert(entries: Entries, path: Path, fnuz: bool | None, progress: Progress) -> dict[str, Any]:
    """To the portable form, and to that flavour of FP8 if one is given."""
    converted = {key: _in_variant(entry, fnuz) for key, entry in entries.items()}
    changed = [key for key, entry in entries.items() if converted[key] is not entry]
    quantized = [key for key in changed if isinstance(entries[key], Quantized)]
    rounded = {key: count for key in quantized if (count := variants.count_rounded(entries[key]))}
    with replacing_file(path) as file, ThreadPoolExecutor(1) as writer:
        portable.write(file, converted, progress, writer)
    return {"changed_flavour": changed, "rounded": rounded}


def strip(entries: Entries, path: Path, progress: Progress) -> dict[str, Any]:
    """To a safetensors file of plain tensors."""
    kept = {k: each for k, each in entries.items() if is_tensor(each) and not is_extra_state(k)}
    tensors = {key: Lazy(each.shape, each.dtype, each.read) for key, each in kept.items()}
    with replacing_file(path) as file, ThreadPoolExecutor(1) as writer:
        safetensors_files.write(file, tensors, progress=progress, executor=writer)
    return {
        "dequantized": [key for key, each in kept.items() if isinstance(each, Quantized)],
        "removed": [key for key in entries if key not in kept],
    }


def _in_variant(entry: Any, fnuz: bool | None) -> Any:
    if fnuz is not None and isinstance(entry, Quantized):
        return variants.in_variant(entry, fnuz)
    return rescaled(entry, fnuz) if fnuz is not None and isinstance(entry, Fp8State) else entry
