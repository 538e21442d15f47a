"""Where Transformer Engine's names live. One row is one object, under every path it has had.

Paths are relative to `transformer_engine.pytorch`; `..` steps up to `transformer_engine`. They
are tried in order, so the top-level export leads and deprecated shims come last. A row may join
two names only if callers use both in the same way.
"""

from typing import NamedTuple


class Symbol(NamedTuple):
    paths: tuple[str, ...]
    advice: str  # what to do on a release that has none of the paths


def _row(*paths: str, advice: str = "") -> Symbol:
    absolute = (
        f"transformer_engine.{path[2:]}"
        if path.startswith("..")
        else f"transformer_engine.pytorch.{path}"
        for path in paths
    )
    return Symbol(tuple(absolute), advice)


def _exported(name: str, *modules: str, advice: str = "") -> Symbol:
    """A name that some release exports at the top level."""
    return _row(name, *(f"{module}.{name}" for module in modules), advice=advice)


def _internal(name: str, *modules: str, advice: str = "") -> Symbol:
    return _row(*(f"{module}.{name}" for module in modules), advice=advice)


def _storage(name: str, module: str) -> Symbol:
    """TE 2.9 renamed each format's `*Base` class to `*Storage`."""
    return _row(
        f"{name}Storage",
        f"tensor.{name}Storage",
        f"tensor.storage.{module}_storage.{name}Storage",
        f"tensor._internal.{module}_base.{name}Base",
    )


def _manager(new: str, old: str) -> Symbol:
    return _row(
        f"quantization.FP8GlobalStateManager.{new}",
        f"quantization.FP8GlobalStateManager.{old}",
        f"fp8.FP8GlobalStateManager.{new}",
        f"fp8.FP8GlobalStateManager.{old}",
    )


def _state(old: str) -> Symbol:
    """TE 2.15 moved the manager's class attributes into an object."""
    return _manager(f"quantization_state.{old.lower()}", old)


_QUANTIZED = ("quantized_tensor", "tensor.quantized_tensor", "tensor")
_FP8 = ("quantization", "fp8")
_ROPE = ("attention.rope", "dot_product_attention.rope", "attention")
_GEMM = ("cpp_extensions.gemm", "cpp_extensions")
_RECIPE = "..common.recipe"

SYMBOLS = (
    # Quantised tensors
    _exported("QuantizedTensor", *_QUANTIZED),
    _exported("Quantizer", *_QUANTIZED),
    _exported("prepare_for_saving", *_QUANTIZED),
    _exported("restore_from_saved", *_QUANTIZED),
    _row(
        "QuantizedTensorStorage",
        *(f"{module}.QuantizedTensorStorage" for module in _QUANTIZED),
        "tensor.quantized_tensor.QuantizedTensorBase",
        advice="Before TE 2.4 the storage classes share no base class.",
    ),
    _storage("Float8Tensor", "float8_tensor"),
    _storage("MXFP8Tensor", "mxfp8_tensor"),
    _storage("Float8BlockwiseQTensor", "float8_blockwise_tensor"),
    _storage("NVFP4Tensor", "nvfp4_tensor"),
    _exported("Float8Tensor", "tensor.float8_tensor", "tensor", "float8_tensor"),
    _exported("Float8Quantizer", "tensor.float8_tensor", "tensor"),
    _exported("Float8CurrentScalingQuantizer", "tensor.float8_tensor", "tensor"),
    _exported("MXFP8Tensor", "tensor.mxfp8_tensor", "tensor"),
    _exported("MXFP8Quantizer", "tensor.mxfp8_tensor", "tensor"),
    _exported("Float8BlockwiseQTensor", "tensor.float8_blockwise_tensor", "tensor"),
    _exported("Float8BlockQuantizer", "tensor.float8_blockwise_tensor", "tensor"),
    _exported("NVFP4Tensor", "tensor.nvfp4_tensor", "tensor"),
    _exported("NVFP4Quantizer", "tensor.nvfp4_tensor", "tensor"),
    _internal("GroupedTensorStorage", "tensor.storage.grouped_tensor_storage"),
    # Recipes and FP8 state
    _internal("Recipe", _RECIPE),
    _internal("Format", _RECIPE),
    _internal("DelayedScaling", _RECIPE),
    _internal("Float8CurrentScaling", _RECIPE),
    _internal("Float8BlockScaling", _RECIPE),
    _internal("MXFP8BlockScaling", _RECIPE),
    _internal("NVFP4BlockScaling", _RECIPE),
    _internal("MXFP4BlockScaling", _RECIPE, advice="Only AMD's fork has it."),
    _exported("fp8_autocast", *_FP8),
    _exported("fp8_model_init", *_FP8),
    _exported(
        "autocast",
        "quantization",
        advice="The older `fp8_autocast` takes other arguments: use compat.adapt('autocast').",
    ),
    _exported(
        "quantized_model_init",
        "quantization",
        advice="The arguments of the older `fp8_model_init` vary: "
        "use compat.adapt('quantized_model_init').",
    ),
    _internal("check_fp8_support", *_FP8),
    _internal("get_default_fp8_recipe", *_FP8),
    _internal("FP8GlobalStateManager", *_FP8),
    _manager("autocast_enter", "fp8_autocast_enter"),
    _manager("autocast_exit", "fp8_autocast_exit"),
    _state("FP8_ENABLED"),
    _state("FP8_CALIBRATION"),
    _state("FP8_RECIPE"),
    _state("FP8_DISTRIBUTED_GROUP"),
    _state("FP8_PARAMETERS"),
    _state("FP8_GRAPH_CAPTURING"),
    _state("HIGH_PRECISION_INIT_VAL"),
    _state("IS_FIRST_FP8_MODULE"),
    # Modules
    _exported("Linear", "module.linear", "module"),
    _exported("GroupedLinear", "module.grouped_linear", "module"),
    _exported("LayerNormLinear", "module.layernorm_linear", "module"),
    _exported("LayerNormMLP", "module.layernorm_mlp", "module"),
    _exported("LayerNorm", "module.layernorm", "module"),
    _exported("RMSNorm", "module.rmsnorm", "module"),
    _exported("TransformerLayer", "transformer"),
    _exported("MultiheadAttention", "attention.multi_head_attention", "attention"),
    _exported(
        "DotProductAttention", "attention.dot_product_attention.dot_product_attention", "attention"
    ),
    _exported(
        "InferenceParams", "attention.inference", "dot_product_attention.inference", "attention"
    ),
    _exported("RotaryPositionEmbedding", *_ROPE),
    _internal("apply_rotary_pos_emb", *_ROPE),
    _internal("TransformerEngineBaseModule", "module.base"),
    _internal("FusedAdam", "optimizers", "optimizers.fused_adam"),
    _exported("checkpoint", "distributed"),
    _exported("make_graphed_callables", "graph"),
    # Matrix products
    _internal("general_gemm", *_GEMM),
    _internal("general_grouped_gemm", *_GEMM),
    _internal(
        "general_grouped_gemm_for_grouped_tensor",
        *_GEMM,
        advice="It came with TE 2.14; compat.grouped_mm works on every release.",
    ),
    _internal("get_cublas_workspace_size_bytes", "cpp_extensions.gemm", "module.base"),
    _internal(
        "get_cublas_workspace",
        "cpp_extensions.gemm",
        advice="The older `get_workspace` takes other arguments; compat.adapt('general_gemm') "
        "and compat.adapt('general_grouped_gemm') need no workspace.",
    ),
    _internal(
        "get_workspace",
        "module.base",
        advice="Its successor `get_cublas_workspace` takes other arguments; "
        "compat.adapt('general_gemm') needs no workspace.",
    ),
    _internal(
        "get_multi_stream_cublas_workspace",
        "module.base",
        advice="Its successor `get_cublas_workspace` takes other arguments; "
        "compat.adapt('general_grouped_gemm') needs no workspace.",
    ),
)
