"""Finds non-persistent buffers that `to_empty` left as garbage, and that no checkpoint refills.

`to_empty` leaves no mark on a model, so this goes by evidence: what a transformers model's
constructor computes, whether the parameters were ever written, and what the memory holds.
"""

import copy
import warnings
from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from compat._checkpoint.keys import without_peft_wrappers
from compat._hf.skeleton import build_skeleton
from compat._te.tensors import is_quantized, members_of
from compat._utils.distributed import is_sharded, local_shard
from compat._utils.modules import base_modules

_SAMPLE_SIZE = 1024  # elements of a tensor that are searched for garbage


class _Buffer(NamedTuple):
    path: str  # of its module
    module: nn.Module
    name: str

    @property
    def key(self) -> str:
        return f"{self.path}.{self.name}".removeprefix(".")

    @property
    def tensor(self) -> Tensor:
        tensor: Tensor = local_shard(getattr(self.module, self.name))
        return tensor


class BufferPlan(NamedTuple):
    restored: dict[_Buffer, Tensor]  # with the values to write
    doubtful: list[_Buffer]  # may be garbage, and are left as they are


def plan_buffers(model: nn.Module) -> BufferPlan:
    modules = base_modules(model)
    buffers = [
        buffer for path, module in modules.items() for buffer in _non_persistent(path, module)
    ]
    if not buffers:
        return BufferPlan({}, [])
    fresh = _FreshModules(modules)
    expected = {buffer: fresh.values(buffer, seed=0) for buffer in buffers}
    unknown = [buffer for buffer, values in expected.items() if values is None]
    differing: dict[_Buffer, Tensor] = {}
    for buffer, values in expected.items():
        if values is None or _is_close(buffer.tensor, values) or fresh.has_grown(buffer):
            continue
        again = fresh.values(buffer, seed=1)
        if again is not None and torch.equal(again, values):
            differing[buffer] = values
        else:  # drawn at random, so a new draw is not the one that was trained with
            unknown.append(buffer)

    if not unknown and all(map(_is_longrope, differing)):
        return BufferPlan({}, [])
    is_blank = is_unwritten(model)
    is_emptied = is_blank or any(
        buffer.tensor.is_meta or (_is_garbage(buffer.tensor) and not _is_garbage(values))
        for buffer, values in differing.items()
    )
    # A deep copy is unwritten too, but its weights are sound.
    has_garbage = bool(unknown) and is_blank and _has_garbage_weights(model)
    doubtful = [buffer for buffer in unknown if _is_doubtful(buffer, is_blank, has_garbage)]
    if is_emptied:
        return BufferPlan(differing, doubtful)
    return BufferPlan({}, doubtful + [buffer for buffer in differing if not _is_longrope(buffer)])


@torch.no_grad()
def restore_buffers(model: nn.Module, restored: dict[_Buffer, Tensor]) -> None:
    for buffer, values in restored.items():
        tensor = buffer.tensor
        if tensor.is_meta:
            nearby = (*buffer.module.buffers(recurse=False), next(model.parameters(), values))
            device = next((other for other in nearby if not other.is_meta), values).device
            setattr(buffer.module, buffer.name, values.to(device, tensor.dtype, copy=True))
        elif tensor.is_inference() or not tensor.is_contiguous():
            setattr(buffer.module, buffer.name, values.to(tensor, copy=True))
        else:
            tensor.copy_(values)


def is_unwritten(model: nn.Module) -> bool:
    """Whether most of the weights have never been written in place, as initializing them does."""
    total = written = 0
    parameters = [tensor for tensor in _plain_parameters(model) if not tensor.is_inference()]
    for parameter in parameters:
        is_loaded = getattr(parameter, "_is_hf_initialized", False)  # by `from_pretrained`
        total += parameter.numel()
        written += parameter.numel() if parameter._version or is_loaded else 0
    if 2 * written > total:
        return False
    # Sharding makes new parameters, so those of a sound model look unwritten too.
    return not any(map(is_sharded, parameters)) or _has_garbage_weights(model)


class _FreshModules:
    """Rebuilds modules with the constructor of the transformers model around them."""

    def __init__(self, modules: dict[str, nn.Module]) -> None:
        self._modules = modules
        self._built = cache(self._build)

    def values(self, buffer: _Buffer, seed: int) -> Tensor | None:
        values = getattr(self._counterpart(buffer, seed), buffer.name, None)
        if isinstance(values, Tensor) and not values.is_meta:
            return values if values.shape == buffer.tensor.shape else None
        return None

    def has_grown(self, buffer: _Buffer) -> bool:
        """Whether dynamic RoPE has met a longer sequence, and computed its buffers again."""
        counterpart = self._counterpart(buffer, seed=0)
        return any(
            name.endswith("seq_len_cached") and length != getattr(counterpart, name, None)
            for name, length in vars(buffer.module).items()
        )

    def _counterpart(self, buffer: _Buffer, seed: int) -> nn.Module | None:
        parts = buffer.path.split(".") if buffer.path else []
        for depth in range(len(parts), -1, -1):  # the innermost model is the cheapest to build
            built = self._built(".".join(parts[:depth]), seed)
            counterpart = built.get(without_peft_wrappers(".".join(parts[depth:])))
            if counterpart is not None and isinstance(buffer.module, type(counterpart)):
                # A pipeline stage may have numbered its layers anew.
                indices = {vars(module).get("layer_idx") for module in (counterpart, buffer.module)}
                return counterpart if len(indices) == 1 else None
        return None

    def _build(self, path: str, seed: int) -> dict[str, nn.Module]:
        model = self._modules.get(path)
        if model is None or not hasattr(type(model), "base_model_prefix"):
            return {}
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # the user has had them from the first build
                config: Any = copy.deepcopy(model.config)
                config._experts_implementation = "eager"  # 5.3's constructor refuses ours
                return base_modules(build_skeleton(model, config, seed))
        except Exception:  # a constructor that needs more than a config: its buffers are unknown
            return {}


def _non_persistent(path: str, module: nn.Module) -> Iterator[_Buffer]:
    names = [name for name in module._buffers if name in module._non_persistent_buffers_set]
    # `to_empty` misses plain attributes, such as transformers 4's `original_inv_freq`.
    attributes = vars(module).items() if names else ()
    names += [name for name, value in attributes if isinstance(value, Tensor) and value.is_meta]
    for name in names:
        tensor = getattr(module, name)
        if tensor is not None and tensor.numel() and tensor.layout == torch.strided:
            yield _Buffer(path, module, name)


def _is_close(tensor: Tensor, values: Tensor) -> bool:
    """Whether they are equal but for a cast of the model to BF16 or FP16."""
    if tensor.is_meta:
        return False
    tensor = tensor.detach().cpu()
    values = values.to(tensor.dtype)
    if torch.equal(tensor, values):
        return True
    return tensor.is_floating_point() and torch.allclose(tensor, values, rtol=2**-7, atol=2**-24)


def _is_longrope(buffer: _Buffer) -> bool:
    """Whether it holds LongRoPE's frequencies, which each forward picks anew."""
    is_picked = buffer.name.endswith("inv_freq") and "original" not in buffer.name
    return is_picked and "longrope" in str(getattr(buffer.module, "rope_type", ""))


def _is_doubtful(buffer: _Buffer, is_blank: bool, has_garbage_weights: bool) -> bool:
    tensor = buffer.tensor
    if tensor.is_meta:
        return True
    if not is_blank or tensor.is_inference():
        return False
    is_refilled = tensor._version > 0
    return _is_garbage(tensor) or (has_garbage_weights and not is_refilled)


def _has_garbage_weights(model: nn.Module) -> bool:
    weights = map(local_shard, _plain_parameters(model))
    return any(_is_garbage(weight) for weight in weights if weight.ndim > 1 and weight.numel())


def _is_garbage(tensor: Tensor) -> bool:
    """Whether it looks uninitialized: constant (fresh memory), or with NaNs or subnormals."""
    sample = tensor.detach().flatten()[:_SAMPLE_SIZE].cpu()
    if sample.is_floating_point():
        sample = sample.float()
        if (sample.isnan() | ((sample != 0) & (sample.abs() < 2**-126))).any():
            return True
    return bool((sample == sample[0]).all())


def _plain_parameters(model: nn.Module) -> Iterator[Tensor]:
    for module in base_modules(model).values():
        for parameter in module.parameters(recurse=False):
            if not is_quantized(parameter) and members_of(parameter) is None:
                yield parameter
