"""`adapt`: one frozen signature for a callable on every release."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar, cast

from compat._registry.locating import locate, require_package
from compat._registry.names import is_path, path_for
from compat._registry.symbols import resolve
from compat._utils.compiling import constant_when_compiled
from compat._utils.errors import InvalidValue, Unsupported, did_you_mean

Arguments = dict[str, Any]
_Function = TypeVar("_Function", bound=Callable[..., Any])


class Route(NamedTuple):
    names: tuple[str, ...]  # the present one, then any former one
    former_keywords: Mapping[str, str] = {}
    # Makes, from the arguments, each parameter that only old releases require.
    suppliers: Mapping[str, Callable[[Arguments], Any]] = {}


class Adapted(NamedTuple):
    function: Callable[..., Any]
    route: Route
    defaults: Arguments


ADAPTED: dict[str, Adapted] = {}


def adapted(route: Route) -> Callable[[_Function], _Function]:
    """Gives its body to a function that has only a signature and a docstring."""

    def register(frozen: _Function) -> _Function:
        name, parameters = frozen.__name__, inspect.signature(frozen).parameters
        defaults = {key: each.default for key, each in parameters.items()}
        keys = tuple(parameters)

        @functools.wraps(frozen)
        def function(*args: Any, **kwargs: Any) -> Any:
            frozen(*args, **kwargs)  # for Python's own errors; Dynamo cannot trace `bind`
            return _call(
                name, {**defaults, **{keys[at]: arg for at, arg in enumerate(args)}, **kwargs}
            )

        ADAPTED[name] = Adapted(function, route, defaults)
        return cast(_Function, function)

    return register


def installed(name: str) -> Callable[..., Any]:
    upstream: Callable[..., Any] = resolve(_installed_name(name))
    return upstream


def _call(name: str, arguments: Arguments) -> Any:
    _, route, defaults = ADAPTED[name]
    taken, required = _installed_parameters(name)
    passed = {key: make(arguments) for key, make in route.suppliers.items() if key in required}
    for key, value in arguments.items():
        if key in taken:
            passed[key] = value
        elif route.former_keywords.get(key) in taken:
            passed[route.former_keywords[key]] = value
        elif not _asks_for_nothing(key, value, defaults[key]):
            raise refusal(name, f"has no argument {key!r}. Leave it at its default")
    return installed(name)(**passed)


def refusal(name: str, what: str) -> Unsupported:
    package = str(path_for(ADAPTED[name].route.names[0])).partition(".")[0]
    return Unsupported(f"{name} in {require_package(name, package)[1]} {what}, or upgrade.")


@constant_when_compiled
def _installed_name(name: str) -> str:
    return _first_present(ADAPTED[name].route.names)


@functools.cache
def _first_present(names: tuple[str, ...]) -> str:
    return next((name for name in names[:-1] if locate(name)), names[-1])


@constant_when_compiled
def _installed_parameters(name: str) -> tuple[tuple[str, ...], tuple[str, ...]]:
    return _parameters(installed(name))


@functools.cache
def _parameters(function: Callable[..., Any]) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The names of all, and of those with no default."""
    parameters = inspect.signature(function).parameters
    required = (name for name, each in parameters.items() if each.default is each.empty)
    return tuple(parameters), tuple(required)


def _asks_for_nothing(key: str, value: Any, default: Any) -> bool:
    if key == "quantization_params":  # None, or a None for each group
        return value is None or (isinstance(value, list | tuple) and all(e is None for e in value))
    return value is default or (isinstance(value, int | float) and value == default)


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


def _cache_position(name: str, arguments: Arguments) -> Any:
    """Where the new tokens stand, which later releases work out themselves."""
    import torch

    embeds, mask, cache = (arguments[key] for key in ("inputs_embeds", "attention_mask", "cache"))
    is_padding = isinstance(mask, torch.Tensor) and mask.ndim == 2
    if cache is None and is_padding and mask.shape[1] != embeds.shape[1]:
        what = "needs a cache for a mask whose length is not the input's. Pass one"
        raise refusal(name, what)
    positions = torch.arange(embeds.shape[1], device=embeds.device)
    return positions if cache is None else positions + cache.get_seq_length()


def _route(name: str) -> Route:
    return Route(
        (f"transformers.masking_utils.{name}",),
        former_keywords={"inputs_embeds": "input_embeds", "cache": "past_key_values"},
        suppliers={"cache_position": lambda arguments: _cache_position(name, arguments)},
    )


@adapted(_route("create_causal_mask"))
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


@adapted(_route("create_sliding_window_causal_mask"))
def create_sliding_window_causal_mask(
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
    """Each token sees the last `config.sliding_window` tokens."""


@adapted(_route("create_chunked_causal_mask"))
def create_chunked_causal_mask(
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
    """Each token sees those before it in its chunk of `config.attention_chunk_size`."""


@adapted(_route("create_bidirectional_mask"))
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


@adapted(_route("create_bidirectional_sliding_window_mask"))
def create_bidirectional_sliding_window_mask(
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
    """Each token sees `config.sliding_window` tokens on either side."""


@adapted(_route("create_recurrent_attention_mask"))
def create_recurrent_attention_mask(
    config: Any, inputs_embeds: Any, attention_mask: Any, cache: Any = None
) -> Any:
    """The padding mask, for layers without attention."""


@adapted(_route("create_masks_for_generate"))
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


def adapt(name: str) -> Callable[..., Any]:
    """Return a callable with the same, documented signature on every release.

    An argument that the installed release cannot honour is an error, unless it has its default.
    """
    name = adapted_name(name)
    installed(name)
    return ADAPTED[name].function


def adapted_name(name: str) -> str:
    """Its key in `ADAPTED`."""
    if isinstance(name, str) and is_path(name):
        name = name.rpartition(".")[2]
    if not isinstance(name, str) or name not in ADAPTED:
        raise InvalidValue(_why_not(name))
    return name


def _why_not(name: object) -> str:
    for present, (_, route, _) in ADAPTED.items():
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
