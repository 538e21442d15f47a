"""What no wheel on PyPI shows about Transformer Engine: true renames, and what only AMD's fork has.

Keys are relative to the package. Moves need no row, since the catalogue finds them.
"""

from typing import Literal, NamedTuple

PACKAGE = "transformer_engine"


class _Row(NamedTuple):
    """The keys are "renamed" if callers use all in the same way, and "replaced" if they do not.

    A "replaced" key is never followed, even where it looks as if it had moved.
    "rocm" keys exist only in AMD's fork: all that is in a module, a name, or `callable(keyword)`.
    """

    relation: Literal["renamed", "replaced", "rocm"]
    keys: tuple[str, ...]
    advice: str = ""


def _row(relation: Literal["renamed", "replaced", "rocm"], *keys: str, advice: str = "") -> _Row:
    return _Row(relation, tuple(f"{PACKAGE}.{key}" for key in keys), advice)


def _storage(name: str, module: str) -> _Row:
    old = f"pytorch.tensor._internal.{module}_base:{name}Base"
    return _row("renamed", old, f"pytorch.tensor.storage.{module}_storage:{name}Storage")


def _manager(old: str, new: str) -> _Row:
    manager = "pytorch.quantization:FP8GlobalStateManager"
    return _row("renamed", f"{manager}.{old}", f"{manager}.{new}")


def _state(old: str) -> _Row:
    return _manager(old, f"quantization_state.{old.lower()}")


_ROWS = (
    _row(
        "renamed",
        "pytorch.tensor.quantized_tensor:QuantizedTensorBase",
        "pytorch.quantized_tensor:QuantizedTensorStorage",
    ),
    _storage("Float8Tensor", "float8_tensor"),
    _storage("MXFP8Tensor", "mxfp8_tensor"),
    _storage("Float8BlockwiseQTensor", "float8_blockwise_tensor"),
    _storage("NVFP4Tensor", "nvfp4_tensor"),
    _storage("MXFP4Tensor", "mxfp4_tensor"),
    _row("renamed", "pytorch.utils:non_tn_fp8_gemm_supported",
         "pytorch.utils:is_non_tn_fp8_gemm_supported"),
    _row("renamed", "pytorch.attention:_SplitAlongDim", "pytorch.utils:SplitAlongDim"),
    _manager("fp8_autocast_enter", "autocast_enter"),
    _manager("fp8_autocast_exit", "autocast_exit"),
    _manager("FP8_AUTOCAST_DEPTH", "AUTOCAST_DEPTH"),
    *map(_state, ("FP8_ENABLED", "FP8_CALIBRATION", "FP8_RECIPE", "FP8_DISTRIBUTED_GROUP",
                  "FP8_PARAMETERS", "FP8_GRAPH_CAPTURING", "HIGH_PRECISION_INIT_VAL",
                  "IS_FIRST_FP8_MODULE", "AUTOCAST_DEPTH", "global_amax_buffer",
                  "global_amax_history_buffer", "global_scale_buffer", "autocast_arguments",
                  "fp8_tensors_recompute_buffer", "skip_fp8_weight_update_tensor")),
    _row("replaced", "pytorch.quantization:autocast",
         advice="The older `fp8_autocast` takes other arguments: use compat.adapt('autocast')."),
    _row("replaced", "pytorch.quantization:quantized_model_init",
         advice="The arguments of the older `fp8_model_init` vary: "
         "use compat.adapt('quantized_model_init')."),
    _row("replaced", "pytorch.module.base:get_workspace",
         "pytorch.module.base:get_multi_stream_cublas_workspace",
         "pytorch.cpp_extensions.gemm:get_cublas_workspace",
         advice="The workspace functions differ in their arguments; compat.adapt('general_gemm') "
         "and compat.adapt('general_grouped_gemm') need no workspace."),
    _row("replaced", "pytorch.cpp_extensions.gemm:general_grouped_gemm_for_grouped_tensor",
         advice="compat.grouped_mm works on every release."),
    _row("replaced", "pytorch.cpu_offload:CPUOffloadEnabled",
         "pytorch.cpu_offload:CPUOffloadedLayer",
         advice="Its namesake in `cpu_offload_v1` is set only under NVTE_CPU_OFFLOAD_V1=1: "
         "call `is_cpu_offload_enabled()`."),
    _row("rocm", "common:te_rocm_build", "common:is_fp8_fnuz", "pytorch.utils:is_fp8_fnuz",
         "pytorch.utils:get_torch_float8_e4m3_type", "pytorch.utils:get_torch_float8_e5m2_type",
         "pytorch.triton_kernels:", "pytorch.tensor.fsdp2_allgather_tensor:",
         "pytorch.tensor.fsdp2_allgather_tensor:FSDPAGTensor"),
    _row("rocm", "common.recipe:MXFP4BlockScaling", "common.recipe:Recipe.mxfp4",
         "pytorch.quantization:check_mxfp4_support", "pytorch.quantization:is_mxfp4_available",
         "pytorch.quantization:FP8GlobalStateManager.is_mxfp4_available",
         "pytorch.tensor.mxfp4_tensor:", "pytorch.tensor.mxfp4_tensor:MXFP4Tensor",
         "pytorch.tensor.mxfp4_tensor:MXFP4Quantizer",
         "pytorch.tensor._internal.mxfp4_tensor_base:",
         "pytorch.tensor.storage.mxfp4_tensor_storage:",
         "pytorch.tensor.storage.mxfp4_tensor_storage:MXFP4TensorStorage"),
    _row("rocm",
         *(f"pytorch.module.grouped_linear:GroupedLinear.forward({keyword})"
           for keyword in ("m_splits_tensor", "actual_m_splits", "unpad_output")),
         *(f"pytorch.module.{module}.__init__({keyword})"
           for module in ("linear:Linear", "layernorm_linear:LayerNormLinear",
                          "layernorm_mlp:LayerNormMLP")
           for keyword in ("keep_fp8_weight_transpose_cache", "use_fsdp2"))),
)  # fmt: skip

RENAMES = tuple(row.keys for row in _ROWS if row.relation == "renamed")
ADVICE = {key: row.advice for row in _ROWS if row.relation == "replaced" for key in row.keys}
ROCM_ONLY = tuple(key for row in _ROWS if row.relation == "rocm" for key in row.keys)
