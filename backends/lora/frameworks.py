"""What LoRA has to ask of a training framework that has layers and parallelism of its own.

`Framework` answers for torch, TE and transformers. An integration subclasses it, and is imported
only when one of its framework's modules turns up.
"""

import functools
import pkgutil
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import nn

from compat._backends.expert_modules import expert_weight_names, is_transposed

if TYPE_CHECKING:
    from compat._backends.lora.sites import Kind, Site
    from compat._backends.lora.tensor_parallel import Split

_INTEGRATIONS = {  # by the package that defines a module's class
    "megatron.core.": "compat._backends.integrations.megatron.lora:Megatron",
    "nemo_automodel.": "compat._backends.integrations.automodel:Automodel",
}
ROUTER_BIAS = (
    "save_adapter saves adapters only, but training has also moved the routers' {}, without which "
    "the adapter gives other outputs. Save those buffers too, or train with {}=0."
)


class Segments(NamedTuple):
    """What a fused weight's rows are made of, such as Q, K and V, or gate and up."""

    sizes: tuple[int, ...]  # in rows, on this rank
    interleaved: bool = False  # whether they repeat, as for each GQA group

    def sharded_sizes(self, rows: int) -> list[int]:
        """Of the segments that are split over ranks. Interleaved ones are split as one."""
        return [rows] if self.interleaved else list(self.sizes)


class Framework:
    # Of one layer. None leaves the answer to what torch or TE says of it.

    def kind_of(self, layer: nn.Module) -> "Kind | None":
        return None

    def forward_of(self, layer: nn.Module) -> Callable[..., Any] | None:
        """The adapted forward, in the form of those in `forwards.FORWARDS`."""
        return None

    def expert_weights(self, experts: Any) -> tuple[tuple[str, ...], bool]:
        """The names of a module's stacked weights, and whether they are [E, K, N]."""
        return expert_weight_names(experts), is_transposed(experts)

    def split_of(self, layer: nn.Module) -> "Split | None":
        return None

    def expert_group(self, layer: nn.Module) -> Any:
        """The ranks over which a layer of plain tensors has its experts spread, in order."""
        return None

    def obstacle(self, site: "Site") -> str | None:
        return None

    def shards_adapters(self, site: "Site") -> bool:
        """Whether a weight that is a DTensor can take an adapter, placed as it is."""
        return False

    # Of a layer in its model.

    def obstacle_in(self, parent: nn.Module, child: str) -> str | None:
        return None

    def segments_of(self, name: str, sites: Mapping[str, "Site"]) -> Segments | None:
        return None

    # Of a model.

    def is_head(self, name: str) -> bool:
        return False

    def follow_adapters(self, model: nn.Module) -> None:
        """Called whenever adapters have been added, removed or switched."""

    def gather_adapters(self, model: nn.Module) -> None:
        """Finish any communication that the adapters' values still wait for after a step."""

    def file_warnings(self, model: nn.Module, is_loading: bool) -> Iterable[str]:
        """What saving or loading an adapter file would lose."""
        return ()

    def global_names(self, model: nn.Module) -> Mapping[str, str]:
        """Each module's name in the whole model, where that differs from this rank's."""
        return {}

    def stage_groups(self, model: nn.Module) -> list[Any]:
        """The process groups whose ranks hold different layers of the model."""
        return []


PLAIN = Framework()


def framework_of(module: object) -> Framework:
    cls: type = type(module)
    return _framework_of(cls)


def framework_in(model: nn.Module) -> Framework:
    return next((found for m in model.modules() if (found := framework_of(m)) is not PLAIN), PLAIN)


@functools.lru_cache(maxsize=1024)
def _framework_of(cls: type) -> Framework:
    for package, path in _INTEGRATIONS.items():
        if any(base.__module__.startswith(package) for base in cls.__mro__):
            return _load(path)
    return PLAIN


@functools.cache
def _load(path: str) -> Framework:
    framework: Framework = pkgutil.resolve_name(path)()
    return framework
