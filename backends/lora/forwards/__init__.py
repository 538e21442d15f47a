"""For each kind of module, its forward pass with updates.

Each takes the layer, its own `forward`, its updates by part, and then the call's arguments.
"""

from collections.abc import Callable
from typing import Any

from compat._backends.lora.forwards import experts, linear, mlp
from compat._backends.lora.sites import Kind

FORWARDS: dict[Kind | None, Callable[..., Any]] = {
    "nn.Linear": linear.linear,  # one function for both, since `use_te` changes a layer's class
    "te.Linear": linear.linear,
    "te.LayerNormLinear": linear.normed_linear,
    "te.LayerNormMLP": mlp.mlp,
    "te.GroupedLinear": experts.grouped_linear,
    "experts": experts.transformers_experts,
}
