"""`adapt`: one frozen signature for a callable on every release.

To add one, write its signature and docstring at the end of this file, under `@routed`. If its
behavior changed too, write it out in `te_calls.py`.
"""

import inspect
from collections.abc import Callable
from types import FunctionType
from typing import Any

from compat._registry import te_calls  # noqa: F401 (registers its functions)
from compat._registry.routes import ADAPTED as ADAPTED
from compat._registry.routes import Arguments, Function, Route, installed_name, refusal, routed
from compat._registry.symbols import resolve
from compat._utils.errors import InvalidValue, did_you_mean
from compat._utils.positions import cache_position

_GEMM = "transformer_engine.pytorch.cpp_extensions.gemm"
_WORKSPACES = {
    "workspace": lambda _: resolve("get_workspace")(),
    "workspaces": lambda _: resolve("get_multi_stream_cublas_workspace")(),
}


def adapt(name: str) -> Callable[..., Any]:
    """Return a callable with the same, documented signature on every release.

    An argument that the installed release cannot honor is an error, unless it has its default.
    """
    name = adapted_name(name)
    resolve(installed_name(name))  # so that an absent one raises now
    return ADAPTED[name].function


def adapted_name(name: str) -> str:
    """The key in `ADAPTED` for a bare name or a path. Raises if there is none."""
    if isinstance(name, str) and adapted_form(name):
        name = name.rpartition(".")[2]
    if not isinstance(name, str) or name not in ADAPTED:
        raise InvalidValue(_why_not(name))
    return name


def adapted_form(path: str) -> str | None:
    """The name under which a path's function is adapted. Namesakes in other packages are not."""
    package, last = path.partition(".")[0], path.rpartition(".")[2]
    for name, (_, route, _) in ADAPTED.items():
        if last in (other.rpartition(".")[2] for other in route.names) and package == route.package:
            return name
    return None


def _why_not(name: object) -> str:
    for present, entry in ADAPTED.items():
        route = entry.route
        if name in route.names[1:]:
            renamed = [f"{new!r} for {old!r}" for new, old in route.former_keywords.items()]
            keywords = f", with {' and '.join(renamed)}" if renamed else ""
            return (
                f"{name!r} is adapted by its later name: use compat.adapt({present!r}){keywords}."
            )
    return (
        f"There is no adapted form of {name!r}; there is one for {', '.join(sorted(ADAPTED))}."
        f"{did_you_mean(str(name), ADAPTED)} For any other name, use compat.resolve."
    )


@routed(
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


@routed(Route(("quantized_model_init", "fp8_model_init")))
def quantized_model_init(
    enabled: bool = True, recipe: Any = None, preserve_high_precision_init_val: bool = False
) -> Any:
    """A context in which new TE modules hold their weights quantized."""


@routed(Route((f"{_GEMM}.general_gemm",), suppliers=_WORKSPACES))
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
    """TE's GEMM, with the workspace supplied where a release needs one."""


@routed(Route((f"{_GEMM}.general_grouped_gemm",), suppliers=_WORKSPACES))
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
    """TE's grouped GEMM, with the workspaces supplied where a release needs them."""


@routed(Route(("cast_master_weights_to_fp8",)))
def cast_master_weights_to_fp8(
    model_weights: Any,
    master_weights: Any,
    start_offsets: Any,
    group: Any,
    fsdp_shard_model_weights: Any = None,
    manual_post_all_gather_processing: bool = False,
) -> Any:
    """Quantize each rank's shards of the master weights into the model's FP8 weights."""


def _adapted_mask(frozen: Function) -> Function:
    """`routed`, for the function of that name in transformers' `masking_utils`."""
    name = frozen.__name__

    def positions(given: Arguments) -> Any:
        found = cache_position(given["inputs_embeds"], given["attention_mask"], given["cache"])
        if found is not None:
            return found
        raise refusal(
            name, "needs a cache for a mask whose length is not the input's. Pass one, or upgrade"
        )

    route = Route(
        (f"transformers.masking_utils.{name}",),
        former_keywords={"inputs_embeds": "input_embeds", "cache": "past_key_values"},
        suppliers={"cache_position": positions},
    )
    return routed(route)(frozen)


def _mask_like(other: Callable[..., Any], name: str, doc: str) -> Callable[..., Any]:
    """Adapt a mask function that has the same signature as `other`."""
    frozen = inspect.unwrap(other)
    twin = FunctionType(frozen.__code__, globals(), name, frozen.__defaults__)
    twin.__qualname__, twin.__doc__, twin.__annotations__ = name, doc, frozen.__annotations__
    return _adapted_mask(twin)


@_adapted_mask
def create_causal_mask(
    config: Any,
    inputs_embeds: Any,
    attention_mask: Any,
    cache: Any,
    position_ids: Any = None,
    or_mask_function: Any = None,
    and_mask_function: Any = None,
    block_sequence_ids: Any = None,
    layer_idx: int | None = None,
    allow_is_causal_skip: bool = True,
) -> Any:
    """Each token sees itself and all before it."""


create_sliding_window_causal_mask = _mask_like(
    create_causal_mask,
    "create_sliding_window_causal_mask",
    "Each token sees the last `config.sliding_window` tokens.",
)
create_chunked_causal_mask = _mask_like(
    create_causal_mask,
    "create_chunked_causal_mask",
    "Each token sees those before it in its chunk of `config.attention_chunk_size`.",
)


@_adapted_mask
def create_bidirectional_mask(
    config: Any,
    inputs_embeds: Any,
    attention_mask: Any,
    encoder_hidden_states: Any = None,
    cache: Any = None,
    or_mask_function: Any = None,
    and_mask_function: Any = None,
    allow_is_bidirectional_skip: bool = True,
    position_ids: Any = None,
) -> Any:
    """Each token sees all that is not padding."""


create_bidirectional_sliding_window_mask = _mask_like(
    create_bidirectional_mask,
    "create_bidirectional_sliding_window_mask",
    "Each token sees `config.sliding_window` tokens on either side.",
)


@_adapted_mask
def create_recurrent_attention_mask(
    config: Any, inputs_embeds: Any, attention_mask: Any, cache: Any = None
) -> Any:
    """The padding mask, for layers without attention."""


@_adapted_mask
def create_masks_for_generate(
    config: Any,
    inputs_embeds: Any,
    attention_mask: Any,
    cache: Any,
    position_ids: Any = None,
    or_mask_function: Any = None,
    and_mask_function: Any = None,
    block_sequence_ids: Any = None,
) -> Any:
    """The mask, or one for each layer type, that the model's config calls for."""
