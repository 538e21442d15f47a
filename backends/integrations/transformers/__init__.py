"""transformers' experts on the fused block, with quantized weights on request."""

from compat._backends.integrations.transformers.converting import _Registration, convert, register
from compat._backends.integrations.transformers.ddp import _IgnoredByDdp, _warn_if_replicas_differ
from compat._backends.integrations.transformers.quantizing import _warn_if_replaced
from compat._backends.integrations.transformers.saving import _save_values

# Pickled models name the private ones here.
__all__ = [
    "_IgnoredByDdp",
    "_Registration",
    "_save_values",
    "_warn_if_replaced",
    "_warn_if_replicas_differ",
    "convert",
    "register",
]
