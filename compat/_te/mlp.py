"""Runs a `LayerNormMLP` as TE's `LayerNormLinear`, activation and `Linear`, on its own state.

The two halves are not children of the MLP and own nothing. Each call lends them its parameters,
settings, FP8 state and cached weights, so checkpoints and FSDP2 see the MLP unchanged.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

from compat._registry.signatures import adapt
from compat._registry.symbols import resolve
from compat._te.objects import SLOTS_PER_GEMM

# Attributes that mean the same on all three classes. A release or vendor has only some of them.
_SHARED_ATTRIBUTES = (
    *("training", "fp8", "fp8_calibration", "fp8_meta", "primary_weights_in_fp8"),
    *("tp_group", "tp_group_initialized", "symmetric_ar_type", "fsdp_group", "_is_fsdp2"),
    *("fuse_wgrad_accumulation", "wgrad_store", "keep_fp8_weight_transpose_cache", "use_fsdp2"),
)
_FC1_ATTRIBUTES = (
    *_SHARED_ATTRIBUTES,
    *("eps", "zero_centered_gamma", "return_layernorm_output"),
    *("fwd_ln_sm_margin", "bwd_ln_sm_margin", "inf_ln_sm_margin"),
)
_FC2_ATTRIBUTES = (*_SHARED_ATTRIBUTES, "return_bias", "apply_bias", "gemm_bias_unfused_add")

_halves: "WeakKeyDictionary[Any, tuple[Any, Any]]" = WeakKeyDictionary()


@contextmanager
def halves_of(mlp: Any) -> Iterator[tuple[Any, Any]]:
    if mlp not in _halves:
        _halves[mlp] = _build(mlp)
    halves = fc1, fc2 = _halves[mlp]
    mlp.init_fp8_metadata(num_gemms=2)
    getattr(mlp, "is_fsdp2", None)  # which sets `_is_fsdp2`
    _lend(mlp, fc1, 0, _FC1_ATTRIBUTES, "layer_norm_weight", "layer_norm_bias")
    _lend(mlp, fc2, 1, _FC2_ATTRIBUTES)
    try:
        yield halves
    finally:
        for name, half in zip(("fc1_weight", "fc2_weight"), halves, strict=True):
            if (cached := half._fp8_workspaces.pop("weight", None)) is not None:
                mlp._fp8_workspaces[name] = cached
            half._parameters.clear()  # or they would outlive their replacement


def activation_kernels(mlp: Any) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """The MLP's `act(x)` and `dact(grad, x)`, with results in high precision."""
    act, dact, *_ = resolve("_act_func")(mlp.activation)
    options = getattr(mlp, "activation_params", None) or {}
    return (
        lambda x: act(x, None, **options),
        lambda grad, x: dact(grad, x, None, **options),
    )


def _build(mlp: Any) -> tuple[Any, Any]:
    (fc1_out, hidden), fc2_in = mlp.fc1_weight.shape, mlp.fc2_weight.shape[1]
    column, row = ("column", "row") if mlp.set_parallel_mode else (None, None)
    options = {
        "bias": mlp.use_bias,
        "device": "meta",
        "tp_size": mlp.tp_size,
        "sequence_parallel": mlp.sequence_parallel,
    }
    with adapt("quantized_model_init")(enabled=False):
        fc1 = resolve("LayerNormLinear")(
            hidden,
            fc1_out * mlp.tp_size,
            normalization=mlp.normalization,
            parallel_mode=column,
            **options,
        )
        fc2 = resolve("Linear")(fc2_in * mlp.tp_size, hidden, parallel_mode=row, **options)
    for half in (fc1, fc2):
        vars(half)["init_fp8_metadata"] = lambda *args, **kwargs: None  # the MLP has done it
        for name in ("bias", "layer_norm_bias"):  # TE's marks for absent parameters
            vars(half).pop(name, None)
    return fc1, fc2


def _lend(mlp: Any, half: Any, gemm: int, attributes: tuple[str, ...], *norm: str) -> None:
    half_state, mlp_state, prefix = vars(half), vars(mlp), f"fc{gemm + 1}"
    half_state.update({name: mlp_state[name] for name in attributes if name in mlp_state})
    names = {"weight": f"{prefix}_weight", "bias": f"{prefix}_bias"} | {name: name for name in norm}
    for name, source in names.items():
        holder = half._parameters if source in mlp._parameters else half_state
        holder[name] = getattr(mlp, source)
    if mlp.fp8 or mlp.fp8_calibration:
        half_state["quantizers"] = {
            direction: mlp.quantizers[direction][gemm * count : (gemm + 1) * count]
            for direction, count in SLOTS_PER_GEMM.items()
        }
    if (cached := mlp._fp8_workspaces.get(names["weight"])) is not None:
        half._fp8_workspaces["weight"] = cached
