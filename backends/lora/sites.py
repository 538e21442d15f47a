"""The kinds of layer that take adapters, and where each keeps its weights."""

import re
from typing import Any, Literal, NamedTuple, get_args

import torch
from torch import Tensor, nn

from compat._backends.expert_modules import in_registry, is_experts
from compat._backends.lora.frameworks import PLAIN, framework_of
from compat._te.objects import is_te
from compat._utils.modules import base_modules, execution_device

Kind = Literal[
    "nn.Linear",
    "te.Linear",
    "te.LayerNormLinear",
    "te.LayerNormMLP",
    "te.GroupedLinear",
    "experts",
    "ColumnParallelLinear",
    "RowParallelLinear",
    "router",
]
TE_KINDS: tuple[Kind, ...] = tuple(kind for kind in get_args(Kind) if kind.startswith("te."))
ADAPTERS = "_compat_adapters"  # the attribute that holds an adapted layer's `Adapters`
PLAIN_KEY = "weight"
MLP_PARTS = ("fc1", "fc2")
# Stock PEFT's adapters on fused modules mean something else, so ours use other keys.
_FUSED_KEYS = {"te.LayerNormLinear": "linear", "te.GroupedLinear": "experts"}
_ROUTER = re.compile(r"(Router|Gate|Gating)$")


class Site(NamedTuple):
    """One weight that can take an adapter."""

    module: Any
    part: str = ""  # which one, in a module that has two

    @property
    def kind(self) -> Kind | None:
        return kind_of(self.module)

    @property
    def key(self) -> str:
        """The KEY in its adapters' parameters `lora_A.NAME.KEY` and `lora_B.NAME.KEY`."""
        return self.part or _FUSED_KEYS.get(self.kind or "", PLAIN_KEY)

    @property
    def weight_names(self) -> list[str]:
        """Several for a GroupedLinear, one for each expert, and for TE's `parameters_split`."""
        if self.part:
            return [self.part if self.kind == "experts" else f"{self.part}_weight"]
        if self.kind == "te.GroupedLinear" and not hasattr(self.module, "weight"):
            return [f"weight{expert}" for expert in range(self.module.num_gemms)]
        return list(getattr(self.module, "weight_names", ["weight"]))

    @property
    def weights(self) -> list[Tensor]:
        return [getattr(self.module, name) for name in self.weight_names]

    @property
    def device(self) -> torch.device:
        return execution_device(self.module, self.weights[0])

    @property
    def is_transposed(self) -> bool:
        """Whether the weight is stored as [E, K, N]. Then lora_a and lora_b are transposed too."""
        return self.kind == "experts" and framework_of(self.module).expert_weights(self.module)[1]

    @property
    def shape(self) -> tuple[int, ...]:
        """[N, K], or [E, N, K] for experts, as this rank holds it."""
        if self.kind == "te.GroupedLinear":
            return self.module.num_gemms, self.module.out_features, self.module.in_features
        weights = self.weights
        if self.kind == "experts":
            experts, rows, columns = weights[0].shape
            return (experts, columns, rows) if self.is_transposed else (experts, rows, columns)
        return sum(weight.shape[0] for weight in weights), weights[0].shape[1]


def kind_of(module: nn.Module) -> Kind | None:
    if isinstance(module, nn.Linear):
        return "nn.Linear"
    if is_experts(module):
        return "experts"
    if kind := framework_of(module).kind_of(module):
        return kind
    te_kinds = (kind for kind in TE_KINDS if is_te(module, kind.removeprefix("te.")))
    return next(te_kinds, "router" if _is_router(module) else None)


def _is_router(module: nn.Module) -> bool:
    """One that holds its weight itself, as most do from transformers 5."""
    has_matrix = getattr(module._parameters.get("weight"), "ndim", 0) == 2
    is_plain = framework_of(module) is PLAIN
    return has_matrix and is_plain and _ROUTER.search(type(module).__name__) is not None


def is_opt_in(module: nn.Module) -> bool:
    """Whether a target selects it only if it selects nothing else, as "down_proj" may."""
    return kind_of(module) == "router" or (is_experts(module) and not in_registry(module))


def parts_of(module: nn.Module) -> tuple[str, ...]:
    """The parts of a module that has two weights. Empty for any other."""
    kind = kind_of(module)
    if kind == "experts":
        return framework_of(module).expert_weights(module)[0]
    return MLP_PARTS if kind == "te.LayerNormMLP" else ()


def site_name(module_name: str, part: str) -> str:
    return ".".join(filter(None, (module_name, part)))


def module_name(name: str, site: Site) -> str:
    return name.rpartition(".")[0] if site.part else name


def possible_sites(model: nn.Module) -> dict[str, Site]:
    """Every module, adaptable or not, and each of its parts, by name."""
    return {
        site_name(name, part): Site(module, part)
        for name, module in base_modules(model).items()
        for part in ("", *parts_of(module))
    }
