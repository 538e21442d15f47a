"""`adapt`: one frozen signature for each callable whose arguments changed between releases.

The functions at the end of this file are those signatures, taken from TE 2.21. The installed
callable's own signature decides how arguments reach it; versions are never compared.
"""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

from compat._environment.te_build import load_te
from compat._errors import InvalidValue, Unsupported, did_you_mean
from compat._registry.symbols import resolve

_Adapted = Callable[..., Any]


def adapt(name: str) -> _Adapted:
    """Return a callable with the same, documented signature on every release.

    An argument that the installed release cannot honour is an error, unless it has its default.
    """
    if name not in _ADAPTED:
        raise InvalidValue(
            f"There is no adapted form of {name!r}; there is one for {', '.join(_ADAPTED)}."
            f"{did_you_mean(str(name), _ADAPTED)} For any other name, use compat.resolve."
        )
    _installed(name)
    return _ADAPTED[name]


_FORMER_NAMES = {"autocast": "fp8_autocast", "quantized_model_init": "fp8_model_init"}
_FORMER_KEYWORDS = {"recipe": "fp8_recipe", "amax_reduction_group": "fp8_group"}
# Parameters that only old releases have, and the TE function whose result each one takes.
_SUPPLIERS = {"workspace": "get_workspace", "workspaces": "get_multi_stream_cublas_workspace"}


def _installed(name: str) -> _Adapted:
    renamed_since = name in _FORMER_NAMES and load_te().state == "ready" and not resolve(name, None)
    upstream: _Adapted = resolve(_FORMER_NAMES[name] if renamed_since else name)
    return upstream


@functools.cache
def _parameters(function: _Adapted) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(function).parameters


def _call(name: str, arguments: dict[str, Any]) -> Any:
    upstream = _installed(name)
    taken = _parameters(upstream)
    passed = {key: resolve(supplier)() for key, supplier in _SUPPLIERS.items() if key in taken}
    for key, value in arguments.items():
        if key in taken:
            passed[key] = value
        elif _FORMER_KEYWORDS.get(key) in taken:
            passed[_FORMER_KEYWORDS[key]] = value
        elif not _asks_for_nothing(value, _parameters(_ADAPTED[name])[key].default):
            raise Unsupported(
                f"{name} in Transformer Engine {load_te().version} has no argument {key!r}. "
                "Leave it at its default, or upgrade TE."
            )
    return upstream(**passed)


def _asks_for_nothing(value: Any, default: Any) -> bool:
    if isinstance(value, list | tuple):  # one quantiser a group
        return all(each is None for each in value)
    return value is default or (isinstance(value, int | float) and value == default)


def autocast(
    enabled: bool = True,
    calibrating: bool = False,
    recipe: Any = None,
    amax_reduction_group: Any = None,
    _graph: bool = False,
) -> Any:
    """A context in which TE's modules compute in the recipe's low precision."""
    return _call("autocast", locals())


def quantized_model_init(
    enabled: bool = True, recipe: Any = None, preserve_high_precision_init_val: bool = False
) -> Any:
    """A context in which new TE modules hold their weights quantised."""
    return _call("quantized_model_init", locals())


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
    return _call("general_gemm", locals())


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
    return _call("general_grouped_gemm", locals())


_ADAPTED: dict[str, _Adapted] = {
    "autocast": autocast,
    "quantized_model_init": quantized_model_init,
    "general_gemm": general_gemm,
    "general_grouped_gemm": general_grouped_gemm,
}
