"""One training codebase on every Transformer Engine 2.x build, CUDA or ROCm.

Every name loads on first use, so importing this package imports neither torch nor TE.
"""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

from compat._utils.moved import add_former_modules as _add_former_modules

__version__ = "0.1.0"
_add_former_modules()

_EXPORTS = {
    "_utils.errors": ["Error", "Unavailable"],
    "_environment.survey": ["probe"],
    "_environment.versions": ["installed"],
    "_registry.symbols": ["resolve"],
    "_registry.signatures": ["adapt"],
    "_registry.keywords": ["accepts"],
    "_registry.capabilities": ["supports", "require", "override"],
    "_registry.precision": ["fp8_format", "alignment"],
    "_registry.ranks": ["compare_ranks"],
    "_aliases": ["install_aliases"],
    "_hf.masks.kinds": ["mask_kinds"],
    "_hf.masks.layer_types": ["register_layer_type"],
    "_hf.masks.building": ["layer_masks"],
    "_hf.rope": ["rope_parameters", "set_rope_parameters"],
    "_hf.tied_weights": ["fix_tied_weights"],
    "_training.fsdp": ["fsdp_units", "apply_fsdp"],
    "_hf.casting": ["disable_input_dtype_casting"],
    "_training.recomputation": ["recompute"],
    "_training.layers": ["enable_recompute"],
    "_checkpoint.reading": ["read_checkpoint"],
    "_checkpoint.saving": ["save_checkpoint"],
    "_checkpoint.loading": ["load_checkpoint"],
    "_checkpoint.resuming": ["low_memory_resume"],
    "_checkpoint.hooks": ["install_state_dict_hooks"],
    "_te.tensors": ["is_quantized", "dequantize"],
    "_backends.quantized.weight": ["quantize"],
    "_quant.scale_layouts": ["scale_offsets"],
    "_backends.grouped_gemm.api": ["grouped_mm", "explain_grouped_mm"],
    "_backends.grouped_gemm.third_party": ["register_backend"],
    "_backends.moe.api": ["grouped_mlp", "moe_mlp"],
    "_backends.te_linear": ["use_te"],
    "_backends.integrations.experts": ["use_experts"],
    "_backends.integrations.transformers.quantizers": ["install_quantizers"],
    "_backends.lora.patching": ["apply_lora", "remove_lora"],
    "_backends.lora.merging": ["merge_lora", "unmerge_lora"],
    "_backends.lora.switching": ["set_adapter", "disable_adapters"],
    "_backends.lora.io.saving": ["save_adapter"],
    "_backends.lora.io.loading": ["load_adapter"],
    "_backends.lora.io.exporting": ["export_adapter"],
    "_backends.integrations.peft.register": ["register_peft_layers"],
}
_HOMES = {name: module for module, names in _EXPORTS.items() for name in names}

if _TYPE_CHECKING:
    from compat._aliases import install_aliases as install_aliases
    from compat._backends.grouped_gemm.api import explain_grouped_mm as explain_grouped_mm
    from compat._backends.grouped_gemm.api import grouped_mm as grouped_mm
    from compat._backends.grouped_gemm.third_party import register_backend as register_backend
    from compat._backends.integrations.experts import use_experts as use_experts
    from compat._backends.integrations.peft.register import (
        register_peft_layers as register_peft_layers,
    )
    from compat._backends.integrations.transformers.quantizers import (
        install_quantizers as install_quantizers,
    )
    from compat._backends.lora.io.exporting import export_adapter as export_adapter
    from compat._backends.lora.io.loading import load_adapter as load_adapter
    from compat._backends.lora.io.saving import save_adapter as save_adapter
    from compat._backends.lora.merging import merge_lora as merge_lora
    from compat._backends.lora.merging import unmerge_lora as unmerge_lora
    from compat._backends.lora.patching import apply_lora as apply_lora
    from compat._backends.lora.patching import remove_lora as remove_lora
    from compat._backends.lora.switching import disable_adapters as disable_adapters
    from compat._backends.lora.switching import set_adapter as set_adapter
    from compat._backends.moe.api import grouped_mlp as grouped_mlp
    from compat._backends.moe.api import moe_mlp as moe_mlp
    from compat._backends.quantized.weight import quantize as quantize
    from compat._backends.te_linear import use_te as use_te
    from compat._checkpoint.hooks import install_state_dict_hooks as install_state_dict_hooks
    from compat._checkpoint.loading import load_checkpoint as load_checkpoint
    from compat._checkpoint.reading import read_checkpoint as read_checkpoint
    from compat._checkpoint.resuming import low_memory_resume as low_memory_resume
    from compat._checkpoint.saving import save_checkpoint as save_checkpoint
    from compat._environment.survey import probe as probe
    from compat._environment.versions import installed as installed
    from compat._hf.casting import disable_input_dtype_casting as disable_input_dtype_casting
    from compat._hf.masks.building import layer_masks as layer_masks
    from compat._hf.masks.kinds import mask_kinds as mask_kinds
    from compat._hf.masks.layer_types import register_layer_type as register_layer_type
    from compat._hf.rope import rope_parameters as rope_parameters
    from compat._hf.rope import set_rope_parameters as set_rope_parameters
    from compat._hf.tied_weights import fix_tied_weights as fix_tied_weights
    from compat._quant.scale_layouts import scale_offsets as scale_offsets
    from compat._registry.capabilities import override as override
    from compat._registry.capabilities import require as require
    from compat._registry.capabilities import supports as supports
    from compat._registry.keywords import accepts as accepts
    from compat._registry.precision import alignment as alignment
    from compat._registry.precision import fp8_format as fp8_format
    from compat._registry.ranks import compare_ranks as compare_ranks
    from compat._registry.signatures import adapt as adapt
    from compat._registry.symbols import resolve as resolve
    from compat._te.tensors import dequantize as dequantize
    from compat._te.tensors import is_quantized as is_quantized
    from compat._training.fsdp import apply_fsdp as apply_fsdp
    from compat._training.fsdp import fsdp_units as fsdp_units
    from compat._training.layers import enable_recompute as enable_recompute
    from compat._training.recomputation import recompute as recompute
    from compat._utils.errors import Error as Error
    from compat._utils.errors import Unavailable as Unavailable
else:
    __all__ = list(_HOMES)

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'compat' has no attribute {name!r}")
        if _HOMES[name].startswith(("_backends.", "_checkpoint.", "_hf.", "_te.", "_training.")):
            from compat._environment.packages import require_torch

            require_torch(f"compat.{name}")
        try:
            home = _import_module(f"compat.{_HOMES[name]}")
        except ModuleNotFoundError as error:
            from compat._utils.errors import Unavailable

            message = f"compat.{name} needs {error.name}. Install it: pip install {error.name}"
            raise Unavailable(message, name=error.name) from error
        value = globals()[name] = getattr(home, name)
        return value

    def __dir__() -> list[str]:
        return sorted({*globals(), *_HOMES})
