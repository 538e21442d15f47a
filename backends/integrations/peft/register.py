"""`register_peft_layers`: makes PEFT wrap TE's modules in `TeLoraLayer`."""

from functools import partial
from typing import Any

from compat._backends.lora.io.peft_config import require_computable
from compat._backends.lora.sites import TE_KINDS
from compat._registry.symbols import resolve
from compat._utils.errors import InvalidType, Unsupported
from compat._utils.handle import Handle, set_attribute


def register_peft_layers(config: Any = None) -> Handle:
    """Make a PEFT `LoraConfig` adapt TE's modules with our layers, which update their weights.

    With no config, this applies to all configs, also those that PEFT reads from a saved adapter.
    """
    if config is None:
        return _for_every_config()
    if type(config) is not resolve("peft.LoraConfig"):
        raise InvalidType(
            f"register_peft_layers takes a peft.LoraConfig or nothing, not {type(config).__name__}."
        )
    require_computable(vars(config))
    if config.target_modules == "all-linear" and _te_classes():
        raise Unsupported(
            "PEFT's 'all-linear' finds none of TE's modules. List them in target_modules, "
            "or use compat.apply_lora."
        )
    return _for_config(config)


def _te_classes() -> list[type]:
    """Empty without TE, where no model has its modules."""
    return [cls for kind in TE_KINDS if (cls := resolve(kind.removeprefix("te."), None))]


def _for_config(config: Any) -> Handle:
    from compat._backends.integrations.peft.layer import TeLoraLayer  # which imports PEFT

    ours = dict.fromkeys(_te_classes(), partial(TeLoraLayer, registered=config))
    # PEFT takes the first class that matches, so what the user has registered stays ahead.
    theirs = config._custom_modules or {}
    return Handle(set_attribute(config, "_custom_modules", theirs | ours | theirs))


def _for_every_config() -> Handle:
    model_class = resolve("peft.LoraModel")
    create = model_class._create_new_module

    def create_with_ours(lora_config: Any, *args: Any, **kwargs: Any) -> Any:
        with _for_config(lora_config):
            return create(lora_config, *args, **kwargs)

    return Handle(set_attribute(model_class, "_create_new_module", staticmethod(create_with_ours)))
