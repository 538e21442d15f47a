"""The modules that hold A and B, and the values that those start from."""

from typing import Any, NamedTuple, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor, nn

from compat._backends.lora.sites import Site
from compat._backends.lora.tensor_parallel import Split, split_of, whole_shape
from compat._utils.distributed import copy_into
from compat._utils.errors import Unsupported

# Megatron reads these from a parameter, to reduce its gradient and to count it once in a norm.
_GROUP_MARKS = ("allreduce", "sequence_parallel")


class Start(NamedTuple):
    """Drawn whole from a seed, so that a factor starts the same however it is sharded."""

    spread: float = 0.0  # a uniform draw's bound, or a normal one's deviation
    seed: int = 0
    is_normal: bool = False
    share: tuple[int, int] = (0, 1)  # of the last dimension: which, of how many


class Factors(nn.Module):
    """One adapter's A, or its B, for each part of a layer."""

    def __init__(self) -> None:
        super().__init__()
        self._starts: dict[str, Start] = {}

    def _add(self, key: str, parameter: nn.Parameter, start: Start) -> None:
        self._parameters[key], self._starts[key] = parameter, start

    def _pop(self, key: str) -> tuple[Any, Start]:
        return self._parameters.pop(key), self._starts.pop(key)

    def reset_parameters(self) -> None:
        for key, start in self._starts.items():
            fill(getattr(self, key), start)

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        # No checkpoint of the base model will fill what `to_empty` allocates here.
        waiting = [key for key in self._starts if getattr(self, key).is_meta]
        super()._apply(*args, **kwargs)  # type: ignore[no-untyped-call]
        for key in waiting:
            fill(getattr(self, key), self._starts[key])
        return self

    def _replicate_for_data_parallel(self) -> NoReturn:
        raise Unsupported(
            "nn.DataParallel cannot replicate LoRA adapters over several GPUs. Use DDP, through "
            "torchrun, or make one GPU visible."
        )

    def extra_repr(self) -> str:
        return ", ".join(f"{key}={list(getattr(self, key).shape)}" for key in self._starts)


def factor_shapes(site: Site, shape: tuple[int, ...], r: int) -> list[list[int]]:
    *experts, outputs, inputs = shape
    order = -1 if site.is_transposed else 1
    return [[*experts, *sizes[::order]] for sizes in ((r, inputs), (outputs, r))]


def new_factors(
    site: Site, r: int, dtype: torch.dtype | None = None, init: bool | str = True
) -> list[tuple[nn.Parameter, Start]]:
    """A and B. `init` is PEFT's `init_lora_weights`: unless it is False, B starts at zero."""
    weight, split = site.weights[0], split_of(site)
    if dtype is None:
        # In FP16, Adam's epsilon and squared gradients round to zero, and one step gives NaN.
        dtype = torch.float32 if weight.dtype == torch.float16 else weight.dtype
    seed, is_normal = _shared_seed(split), init == "gaussian"
    share = (split.rank, split.size) if split and not split.by_column else (0, 1)
    starts = (
        Start(1 / r if is_normal else whole_shape(site)[-1] ** -0.5, seed, is_normal, share),
        Start(0.0 if init else r**-0.5, seed + 1),
    )
    shapes = factor_shapes(site, site.shape, r)
    a, b = (nn.Parameter(torch.empty(each, dtype=dtype, device=weight.device)) for each in shapes)
    for factor, start in zip((a, b), starts, strict=True):
        fill(factor, start)
    _mark_for_megatron(a, b, weight, split)
    return list(zip((a, b), starts, strict=True))


@torch.no_grad()
def fill(factor: Tensor, start: Start) -> None:
    if factor.is_meta:
        return
    if not start.spread:
        factor.zero_()
        return
    (*sizes, last), (own, shares) = factor.shape, start.share
    generator = torch.Generator(factor.device).manual_seed(start.seed)
    whole = torch.empty(*sizes, last * shares, dtype=torch.float32, device=factor.device)
    if start.is_normal:
        whole.normal_(std=start.spread, generator=generator)
    else:
        whole.uniform_(-start.spread, start.spread, generator=generator)
    copy_into(factor, whole.chunk(shares, -1)[own])


def _shared_seed(split: Split | None) -> int:
    seeds = [int(torch.randint(2**31, (), device="cpu"))]
    if split:
        dist.broadcast_object_list(seeds, group=split.group, group_src=0)
    return seeds[0]


def _mark_for_megatron(a: Tensor, b: Tensor, weight: Tensor, split: Split | None) -> None:
    marks = {name: vars(weight)[name] for name in _GROUP_MARKS if name in vars(weight)}
    vars(a).update(marks)
    vars(b).update(marks)
    if split:
        vars(b if split.by_column else a).update(
            tensor_model_parallel=True,
            partition_dim=0 if split.by_column else 1,
            partition_stride=getattr(weight, "partition_stride", 1),
        )
