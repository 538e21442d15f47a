"""`register_peft_layers`."""

from typing import Any

from compat._backends.lora.files.peft_config import require_computable
from compat._backends.lora.sites import TE_KINDS
from compat._errors import InvalidType, Unsupported
from compat._handle import Handle, set_attribute
from compat._registry.symbols import resolve


def register_peft_layers(config: Any) -> Handle:
    """Make a PEFT `LoraConfig` adapt TE's modules with our layers, which update their weights.

    Pass the same object to `get_peft_model`, or as `config` to `PeftModel.from_pretrained`.
    """
    if type(config) is not resolve("peft.LoraConfig"):
        raise InvalidType(
            f"register_peft_layers takes a peft.LoraConfig, not {type(config).__name__}. "
            "For a saved adapter, pass LoraConfig.from_pretrained(dir)."
        )
    require_computable(vars(config))
    if config.target_modules == "all-linear":
        raise Unsupported(
            "PEFT's 'all-linear' finds none of TE's modules. List them in target_modules, "
            "or use compat.apply_lora."
        )
    classes = [resolve(kind.removeprefix("te.")) for kind in TE_KINDS]
    from compat._backends.lora.peft_layer import TeLoraLayer

    # PEFT takes the first class that matches, so what the user has registered stays ahead.
    theirs = config._custom_modules or {}
    mapping = theirs | {each: TeLoraLayer for each in classes if each not in theirs}
    return Handle(set_attribute(config, "_custom_modules", mapping))
