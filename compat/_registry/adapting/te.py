"""The frozen signatures of Transformer Engine's callables, taken from TE 2.21."""

from typing import Any

from compat._registry.adapting.calling import Route, adapted
from compat._registry.symbols import resolve

_GEMM = "transformer_engine.pytorch.cpp_extensions.gemm"
_WORKSPACES = {
    "workspace": lambda _: resolve("get_workspace")(),
    "workspaces": lambda _: resolve("get_multi_stream_cublas_workspace")(),
}


@adapted(
    Route(
        ("autocast", "fp8_autocast"),
        former_keywords={"recipe": "fp8_recipe", "amax_reduction_group": "fp8_group"},
    )
)
def autocast(
    enabled: bool = True,
    calibrating: bool = False,
    recipe: Any = None,
    amax_reduction_group: Any = None,
    _graph: bool = False,
) -> Any:
    """A context in which TE's modules compute in the recipe's low precision."""


@adapted(Route(("quantized_model_init", "fp8_model_init")))
def quantized_model_init(
    enabled: bool = True, recipe: Any = None, preserve_high_precision_init_val: bool = False
) -> Any:
    """A context in which new TE modules hold their weights quantised."""


@adapted(Route((f"{_GEMM}.general_gemm",), suppliers=_WORKSPACES))
def general_gemm(
    A: Any,
    B: Any,
    out_dtype: Any = None,
    quantization_params: Any = None,
    gelu: bool = False,
    gelu_in: Any = None,
    alpha: float = 1.0,
    beta: float | None = None,
    accumulate: bool = False,
    layout: str = "TN",
    out: Any = None,
    bias: Any = None,
    use_split_accumulator: bool = False,
    grad: bool = False,
    ub: Any = None,
    ub_type: Any = None,
    extra_output: Any = None,
    bulk_overlap: bool = False,
) -> Any:
    """TE's matrix product, with the workspace supplied where a release asks for one."""


@adapted(Route((f"{_GEMM}.general_grouped_gemm",), suppliers=_WORKSPACES))
def general_grouped_gemm(
    A: Any,
    B: Any,
    out: Any,
    quantization_params: Any,
    out_dtype: Any,
    layout: str = "TN",
    m_splits: list[int] | None = None,
    gelu: bool = False,
    grad: bool = False,
    accumulate: bool = False,
    bias: Any = None,
    use_bias: bool = False,
    use_split_accumulator: bool = False,
    D_dtype: Any = None,
    single_output: bool = False,
) -> Any:
    """TE's product of lists of matrices, with the workspaces supplied where a release asks."""
