"""The base of a config that was written for transformers 4: its fields, and its form of RoPE."""

from typing import TYPE_CHECKING, Any

from compat._utils.errors import Unsupported

if TYPE_CHECKING:

    class _Stock(Any):  # type: ignore[misc]
        """Stands for the class of transformers that `super()` reaches."""

    Mixin = _Stock
else:
    Mixin = object

# Fields that every config had in transformers 4, and that model code reads.
_DEFAULTS = {
    "tie_word_embeddings": True,
    "is_decoder": False,
    "add_cross_attention": False,
    "cross_attention_hidden_size": None,
    "tie_encoder_decoder": False,
    "torchscript": False,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": None,
    "sep_token_id": None,
    "decoder_start_token_id": None,
}
_LENGTH = "original_max_position_embeddings"


class Config4(Mixin):
    """`rope_theta` and `rope_scaling` hold the values, and `rope_parameters` is a view of them."""

    rope_scaling: Any = None  # hides the property of transformers 5, which is never None

    def __init__(self, **fields: Any) -> None:
        # As in transformers 4, a default also replaces what the subclass has assigned before.
        fields = _DEFAULTS | fields
        if "use_cache" in fields:  # 5 drops it, as a parameter of generation
            self.use_cache = fields.pop("use_cache")
        layer_types = fields.pop("layer_types", None) or self.__dict__.pop("layer_types", None)
        super().__init__(**fields)
        if layer_types is not None:  # 5 would rename "mamba" and "attention"
            self.layer_types = layer_types

    @property
    def rope_parameters(self) -> dict[str, Any]:
        """What makes the RoPE functions of transformers 5 compute as those of 4 did."""
        scaling = self.rope_scaling or {}
        rope_type = scaling.get("rope_type", scaling.get("type", "default"))
        parameters = scaling | {"rope_type": rope_type, "rope_theta": self.rope_theta}
        parameters.pop("partial_rotary_factor", None)
        if getattr(self, "partial_rotary_factor", None) is not None:
            parameters["partial_rotary_factor"] = self.partial_rotary_factor
        if rope_type == "yarn":
            parameters[_LENGTH] = scaling.get(_LENGTH) or self.max_position_embeddings
        elif rope_type == "longrope":  # 4 ignored the length in `rope_scaling`
            length = getattr(self, _LENGTH, None)
            parameters[_LENGTH] = length or self.max_position_embeddings
            if length:
                parameters["factor"] = self.max_position_embeddings / length
        return parameters

    @rope_parameters.setter
    def rope_parameters(self, parameters: dict[str, Any] | None) -> None:
        """Take them from a config that transformers 5 saved without the aliases, for one."""
        scaling = dict(parameters or {})
        if any(isinstance(value, dict) for value in scaling.values()):
            raise Unsupported(
                f"{type(self).__name__} was written for transformers 4, and has no RoPE parameters "
                "by layer type. Set `rope_theta` and `rope_scaling` instead of `rope_parameters`."
            )
        for name in ("rope_theta", "partial_rotary_factor"):
            if (value := scaling.pop(name, None)) is not None:
                setattr(self, name, value)
        is_plain = scaling.get("rope_type", scaling.get("type", "default")) == "default"
        self.rope_scaling = None if is_plain and set(scaling) <= {"rope_type", "type"} else scaling

    def to_diff_dict(self) -> dict[str, Any]:
        """Save a nested config without the fields that it inherits, which it may refuse to load."""
        fields: dict[str, Any] = super().to_diff_dict()
        for name, part in vars(self).items():
            if isinstance(part, Config4) and not getattr(part, "has_no_defaults_at_init", False):
                inherited = [
                    item for item in vars(type(part)()).items() if item in _DEFAULTS.items()
                ]
                fields[name] = dict(
                    item for item in part.to_diff_dict().items() if item not in inherited
                )
        return fields

    def convert_rope_params_to_dict(self, **fields: Any) -> dict[str, Any]:
        fields.pop("ignore_keys_at_rope_validation", None)
        return fields

    def standardize_rope_params(self) -> None:
        """The view is standard already."""

    def validate(self) -> None:
        """Saving checked nothing in transformers 4, and 5 refuses that release's layer types."""
