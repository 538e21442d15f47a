"""Which adapters run and train."""

import warnings
from collections.abc import Collection, Iterable
from contextlib import ExitStack

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from compat._backends.lora.finding import adapted_layers, require_adapters
from compat._errors import InvalidType, InvalidValue
from compat._handle import Handle, set_attribute
from compat._modules import one_or_many
from compat._sharding import reshard


def set_adapter(model: nn.Module, names: str | Iterable[str]) -> None:
    """Make these adapters the ones that run and train. The updates of several add up."""
    wanted = one_or_many(names)
    require_adapters(model, "set_adapter", *wanted)
    if not wanted:
        raise InvalidValue("set_adapter got no name. To run without any, use disable_adapters.")
    activate(model, wanted)


def disable_adapters(model: nn.Module) -> Handle:
    """Run the base model alone, until `.undo()` or the end of the `with` block."""
    require_adapters(model, "disable_adapters")
    restore = ExitStack()
    for _, adapters in adapted_layers(model).values():
        restore.callback(set_attribute(adapters, "is_on", False))
    return Handle(restore.close)


def require_valid_name(name: object) -> None:
    if not isinstance(name, str):
        raise InvalidType(f"An adapter's name must be a string, not {name!r}.")
    if not name or "." in name or hasattr(nn.ModuleDict(), name):
        raise InvalidValue(
            f"{name!r} cannot name an adapter, since it cannot name a module in a ModuleDict. "
            "Choose a word with no dot that is none of its methods."
        )


def activate(model: nn.Module, names: Collection[object]) -> None:
    reshard(model)
    trained: list[Tensor] = []
    for _, adapters in adapted_layers(model).values():
        adapters.activate(names)
        for name, parts in adapters.by_name.items():
            for adapter in parts.values():
                for factor in adapter.factors:
                    factor.requires_grad_(name in names)
                trained += adapter.factors if name in names else ()
    _warn_if_ddp_misses_any(model, trained)


def _warn_if_ddp_misses_any(model: nn.Module, factors: list[Tensor]) -> None:
    wrapper = next((m for m in model.modules() if isinstance(m, DistributedDataParallel)), None)
    if wrapper is None:
        return
    buckets = wrapper.reducer._get_zeros_like_grad_buckets()
    reduced = {id(each) for bucket in buckets for each in bucket.parameters()}
    if not reduced.issuperset(map(id, factors)):
        warnings.warn(
            "DDP averages the gradients only of what trained when it wrapped the model, so each "
            "rank would train this adapter apart. Make it active first, and wrap the model then.",
            stacklevel=4,
        )
