"""Finds the text decoder's config and layers, in a multimodal, wrapped or pruned model too."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from torch import nn

from compat._utils.errors import InvalidType, Unsupported
from compat._utils.modules import unwrapped

_LAYER_LISTS = ("layers", "h", "blocks", "layer")
_CONFIG_FIELDS = ("model_type", "num_hidden_layers", "layer_types")  # any one marks a config
# Where custom code keeps the text config, beside the places that transformers knows.
_TEXT_CONFIGS = ("llm_config", "language_config")


class Decoder(NamedTuple):
    config: Any
    # The modules that lead to the layers and are built from that config, outermost first.
    owners: tuple[nn.Module, ...]
    # By key. A pipeline stage can hold some of the layers only, or None in place of others.
    layers: Mapping[str, nn.Module | None]


def text_config(model_or_config: Any) -> Any:
    config = model_or_config
    if isinstance(config, nn.Module):
        configs = (vars(module).get("config") for module in unwrapped(config).modules())
        config = next((found for found in configs if found is not None), None)
    if not any(hasattr(config, name) for name in _CONFIG_FIELDS):
        raise InvalidType(
            f"A transformers model or config is needed, and this {type(model_or_config).__name__} "
            "is neither. Load one with from_pretrained or AutoConfig.for_model."
        )
    for name in _TEXT_CONFIGS:
        if hasattr(getattr(config, name, None), "model_type"):
            return getattr(config, name)
    if getattr(config, "is_encoder_decoder", False) or not hasattr(config, "get_text_config"):
        return config
    return config.get_text_config(decoder=True)


def find_decoder(model: nn.Module) -> Decoder:
    model = unwrapped(model)
    wanted = type(text_config(model))
    level: list[tuple[nn.Module, ...]] = [(model,)]
    while level:
        found = [decoder for path in level for decoder in _decoder_at(path, wanted)]
        if len(found) == 1:
            return found[0]
        if found:
            raise Unsupported(
                f"{type(model).__name__} has {len(found)} stacks of layers, so its decoder is "
                "ambiguous. Run them through the model's own forward."
            )
        level = [(*path, child) for path in level for child in path[-1].children()]
    raise Unsupported(
        f"{type(model).__name__} has no list of decoder layers named "
        f"{' or '.join(map(repr, _LAYER_LISTS))}. Pass a model that has one."
    )


def index_of(layer: nn.Module | None) -> int | None:
    """The layer's place in the whole model, which its attention records for the cache."""
    modules = () if layer is None else layer.modules()
    indices = (vars(module).get("layer_idx") for module in modules)
    return next((index for index in indices if isinstance(index, int)), None)


def _decoder_at(path: tuple[nn.Module, ...], config_class: type) -> Iterator[Decoder]:
    configs = [config for module in path if (config := vars(module).get("config")) is not None]
    if not configs or type(configs[-1]) is not config_class:
        return
    for name in _LAYER_LISTS:
        stack = path[-1]._modules.get(name)
        if isinstance(stack, nn.ModuleList | nn.ModuleDict | nn.Sequential):
            owners = tuple(m for m in path if type(vars(m).get("config")) is config_class)
            layers = {k: None if m is None else unwrapped(m) for k, m in stack._modules.items()}
            yield Decoder(configs[-1], owners, layers)
