"""The `lora_A` and `lora_B` modules, and how their parameters are initialized."""

from functools import partial
from typing import Any, NamedTuple, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor, nn

from compat._backends.lora.sites import Site
from compat._backends.lora.tensor_parallel import Split, expert_group, full_shape, split_of
from compat._backends.te_linear import new_te_linear
from compat._utils.distributed import copy_into, is_sharded, placed_like
from compat._utils.errors import Unsupported

# Megatron reads these from a parameter, to reduce its gradient and to count it once in a norm.
_MEGATRON_ATTRIBUTES = ("allreduce", "sequence_parallel")


class Start(NamedTuple):
    """Initial values. The full tensor is drawn from the seed, so sharding does not change them."""

    spread: float = 0.0  # a uniform draw's bound, or a normal one's standard deviation
    seed: int = 0
    is_normal: bool = False
    shard: tuple[int, int] = (0, 1)  # of the last dimension: its index, and how many there are
    expert_shard: tuple[int, int] = (0, 1)  # the same, of the first


class Factors(nn.Module):
    """`layer.lora_A[name]` or `layer.lora_B[name]`: a parameter for each site, under its key."""

    _has_no_values = False  # made on the meta device, and neither initialized nor loaded since

    def __init__(self) -> None:
        super().__init__()
        self._starts: dict[str, Start] = {}

    def _take(self, src: "Factors", key: str) -> None:
        self._parameters[key], self._starts[key] = src._parameters.pop(key), src._starts.pop(key)

    def reset_parameters(self) -> None:
        for key, start in self._starts.items():
            _initialize(getattr(self, key), start)
        self._has_no_values = any(getattr(self, key).is_meta for key in self._starts)

    def init_lora_weights(self, *_: Any) -> None:
        """Automodel calls this after its own `to_empty`, which does not go through `_apply`."""
        if self._has_no_values:
            self.reset_parameters()

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        # No checkpoint of the base model will fill what `to_empty` allocates here.
        on_meta = [key for key in self._starts if getattr(self, key).is_meta]
        nn.Module._apply(self, *args, **kwargs)
        for key in on_meta:
            _initialize(getattr(self, key), self._starts[key])
        if on_meta:
            self._has_no_values = getattr(self, on_meta[0]).is_meta
        return self

    def _load_from_state_dict(self, state: Any, prefix: str, *args: Any) -> None:
        super()._load_from_state_dict(state, prefix, *args)
        if all(prefix + key in state and not getattr(self, key).is_meta for key in self._starts):
            self._has_no_values = False

    def _replicate_for_data_parallel(self) -> NoReturn:
        raise Unsupported(
            "nn.DataParallel cannot replicate LoRA adapters over several GPUs. Use DDP, through "
            "torchrun, or make one GPU visible."
        )

    def extra_repr(self) -> str:
        return ", ".join(f"{key}={list(getattr(self, key).shape)}" for key in self._starts)


def lacks_values(holder: nn.Module) -> bool:
    return bool(getattr(holder, "_has_no_values", False))  # which a `te.Linear` may not have


def mark_loaded(holder: Any) -> None:
    if lacks_values(holder):
        holder._has_no_values = False


def as_te_linear(holder: Any) -> nn.Module:
    """A `te.Linear` with the holder's weight, which leaves the meta device as the holder would."""
    n, k = (weight := holder.weight).shape
    linear = new_te_linear(k, n, bias=False, dtype=weight.dtype, device=weight.device)
    linear.weight = weight
    if weight.is_meta:
        vars(linear).update(_starts=holder._starts, _has_no_values=True)
        for method in ("reset_parameters", "init_lora_weights", "_apply"):
            vars(linear)[method] = partial(getattr(Factors, method), linear)
    return linear


def lora_shapes(site: Site, shape: tuple[int, ...], r: int) -> list[list[int]]:
    """For a weight [..., N, K]: lora_a [..., R, K] and lora_b [..., N, R], transposed if it is."""
    *experts, n, k = shape
    order = -1 if site.is_transposed else 1
    return [[*experts, *sizes[::order]] for sizes in ((r, k), (n, r))]


def new_holders(
    site: Site, r: int, dtype: torch.dtype | None = None, init: bool | str = True
) -> tuple[Factors, Factors]:
    """A site's lora_A and lora_B. `init` is PEFT's `init_lora_weights`: unless False, B is zero."""
    weight, split = site.weights[0], split_of(site)
    if dtype is None:
        # In FP16, Adam's epsilon and squared gradients round to zero, and one step gives NaN.
        dtype = torch.float32 if weight.dtype == torch.float16 else weight.dtype
    seed, is_normal = _shared_seed(split), init == "gaussian"
    shard = (split.rank, split.size) if split and not split.column_parallel else (0, 1)
    experts = (0, 1) if (group := expert_group(site)) is None else (group.rank(), group.size())
    starts = (
        Start(
            1 / r if is_normal else full_shape(site)[-1] ** -0.5, seed, is_normal, shard, experts
        ),
        Start(0.0 if init else r**-0.5, seed + 1),
    )
    holders, key = (Factors(), Factors()), site.key
    for holder, shape, start in zip(holders, lora_shapes(site, site.shape, r), starts, strict=True):
        empty = torch.empty(shape, dtype=dtype, device=site.device)
        parameter = nn.Parameter(placed_like(weight, empty) if is_sharded(weight) else empty)
        holder._parameters[key], holder._starts[key] = parameter, start
        holder.reset_parameters()
    lora_a, lora_b = (getattr(holder, key) for holder in holders)
    _mark_for_megatron(lora_a, lora_b, weight, split)
    return holders


@torch.no_grad()
def _initialize(parameter: Tensor, start: Start) -> None:
    if parameter.is_meta:
        return
    if not start.spread:
        parameter.zero_()
        return
    (first, *middle, last), (index, shards) = parameter.shape, start.shard
    expert_index, expert_shards = start.expert_shard
    shape = (first * expert_shards, *middle, last * shards)
    generator = torch.Generator(parameter.device).manual_seed(start.seed)
    full = torch.empty(shape, dtype=torch.float32, device=parameter.device)
    if start.is_normal:
        full.normal_(std=start.spread, generator=generator)
    else:
        full.uniform_(-start.spread, start.spread, generator=generator)
    copy_into(parameter, full.chunk(expert_shards)[expert_index].chunk(shards, -1)[index])


def _shared_seed(split: Split | None) -> int:
    seeds = [int(torch.randint(2**31, (), device="cpu"))]
    if split:
        dist.broadcast_object_list(seeds, group=split.group, group_src=0)
    return seeds[0]


def _mark_for_megatron(lora_a: Tensor, lora_b: Tensor, weight: Tensor, split: Split | None) -> None:
    inherited = {name: vars(weight)[name] for name in _MEGATRON_ATTRIBUTES if name in vars(weight)}
    vars(lora_a).update(inherited)
    vars(lora_b).update(inherited)
    if split:
        vars(lora_b if split.column_parallel else lora_a).update(
            tensor_model_parallel=True,
            partition_dim=lora_a.ndim - (2 if split.column_parallel else 1),
            partition_stride=getattr(weight, "partition_stride", 1),
        )
    if not inherited.get("allreduce", True):
        # Megatron counts an unsplit parameter on the first tensor-parallel rank, and in 0.16
        # does so for experts too, whose groups are others. `shared` is its mark for a duplicate.
        for factor in (lora_a, lora_b):
            if "tensor_model_parallel" not in vars(factor):
                vars(factor).update(tensor_model_parallel=True, shared=bool(split and split.rank))
