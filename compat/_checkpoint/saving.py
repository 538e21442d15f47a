"""`save_checkpoint`."""

from typing import Any

import torch
from torch import Tensor, nn

from compat._atomic import replacing_file
from compat._checkpoint import weights
from compat._checkpoint.files import portable
from compat._checkpoint.files.opening import PathLike, as_path
from compat._checkpoint.lazy import Lazy
from compat._checkpoint.model_entries import TeModule, model_entries
from compat._checkpoint.module_state import state_of
from compat._checkpoint.te_tensors import as_quantized, dequantize, is_quantized
from compat._first_rank import is_first_rank, on_first_rank
from compat._sharding import is_sharded, local_part


@torch.no_grad()
def save_checkpoint(model: nn.Module, path: PathLike) -> None:
    """Write the model's weights and FP8 state as one safetensors file, with no pickle in it.

    The file that was there stays whole until the new one is on the disk. If the model is sharded,
    every rank calls and the first writes.
    """
    destination, state = as_path(path), model_entries(model)
    sharded = {id(value): value for value in state.values() if is_sharded(value)}
    groups = [group for each in sharded.values() for group in each.device_mesh.get_all_groups()]
    is_writer = is_first_rank(groups)
    gathered = {identity: _gathered(each, is_writer) for identity, each in sharded.items()}

    def write() -> None:
        entries = {key: gathered.get(id(each)) or _entry(each) for key, each in state.items()}
        kept = {k: v for k, v in entries.items() if v is not None or state[k] is None}
        with replacing_file(destination) as file:
            portable.write(file, kept)

    on_first_rank(groups, write)


def _entry(value: Any) -> Any:
    if isinstance(value, TeModule):
        return state_of(value.module)
    if quantized := as_quantized(value):
        return quantized.essential()
    if is_quantized(value):  # by a class whose codes only its own methods understand
        return Lazy(tuple(value.shape), value.dtype, lambda: dequantize(value), id(value))
    return Lazy.of(value) if isinstance(value, Tensor) else value


def _gathered(tensor: Any, is_writer: bool) -> Any:
    """Ranks quantise their shares on their own, so codes are kept only if one scale gives all."""
    whole = dequantize(tensor).full_tensor()  # type: ignore[attr-defined]
    if not is_writer:
        return None
    whole, own = whole.cpu(), as_quantized(local_part(tensor))
    return (own and weights.recovered(whole, own.encoding, weights.scale_of(own))) or Lazy.of(whole)
