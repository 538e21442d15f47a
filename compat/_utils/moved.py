"""Keeps the paths that released pickles name, such as those of whole models, importable.

A module that a pickle names and that still exists must keep the name itself.
"""

import sys
from functools import partial
from importlib import import_module
from types import ModuleType

# For each former module, its successor and the names in it, with their new names where they differ.
MOVED = {
    "_wrapping": ("_utils.wrapping", "_forward"),
    "_registry.te_weights": ("_te.weights", "KeptWeight"),
    "_checkpoint.layers": ("_training.layers", "_recomputed _set_switch _when_switched_on"),
    "_checkpoint.recomputation": ("_training.recomputation", "recompute"),
    "_checkpoint.hooks.installing": ("_checkpoint.hooks", "_check_modules"),
    "_checkpoint.hooks.torch_modules": ("_checkpoint.hooks", "_load:_load_torch _save:_save_torch"),
    "_checkpoint.hooks.te_modules": (
        "_checkpoint.hooks",
        "_load:_load_te _save:_save_te _get_extra_state _set_extra_state _register_parameter",
    ),
    "_backends.experts": ("_backends.moe", ""),  # the parent of the next three
    "_backends.experts.gates": ("_backends.activations", "Gate:Activation"),
    "_backends.experts.hook": ("_backends.integrations.transformers", "_Registration"),
    "_backends.experts.quantizing": (
        "_backends.integrations.transformers",
        "_IgnoredByDdp _save_values",
    ),
    "_backends.lora.settings": ("_backends.lora.adapter", "Settings"),
    "_backends.lora.freezing": ("_backends.lora.switching", "_reset_and_keep_frozen"),
    "_backends.lora.packed_weights": ("_backends.lora.merging", "KeptPacked"),
    "_backends.lora.peft_layer": ("_backends.integrations.peft.layer", "TeLoraLayer"),
}


def add_former_modules() -> None:
    """Each stands in `sys.modules`, and imports its successor only when a name is asked for."""
    for former, (successor, names) in MOVED.items():
        module = sys.modules[f"compat.{former}"] = ModuleType(f"compat.{former}")
        new_names = {name.split(":")[0]: name.split(":")[-1] for name in names.split()}
        vars(module)["__getattr__"] = partial(_load, successor, new_names)


def _load(successor: str, new_names: dict[str, str], name: str) -> object:
    if name not in new_names:
        raise AttributeError(name)
    return getattr(import_module(f"compat.{successor}"), new_names[name])
