"""The adapted forms of TE's functions whose behavior changed, and not only their signature.

Each behaves as in TE 2.21, or refuses.
"""

import contextlib
import inspect
from typing import Any

from compat._environment.versions import installed
from compat._registry.keywords import accepts
from compat._registry.routes import Route, adapted, call, refusal, takes
from compat._registry.symbols import resolve
from compat._utils.errors import InvalidValue

_TE = "transformer_engine.pytorch"


@adapted(Route(("apply_rotary_pos_emb",)))
def apply_rotary_pos_emb(
    t: Any,
    freqs: Any,
    tensor_format: str = "sbhd",
    start_positions: Any = None,
    interleaved: bool = False,
    fused: bool = False,
    cu_seqlens: Any = None,
    cp_size: int = 1,
    cp_rank: int = 0,
) -> Any:
    """`t`, rotated by the angles in `freqs`."""
    name, is_packed = "apply_rotary_pos_emb", tensor_format == "thd"
    if not takes(name, "start_positions"):  # before 2.3
        if is_packed and not fused:
            raise refusal(name, "has no unfused kernel for 'thd'. Pass fused=True, or upgrade")
        if cp_size > 1 and not is_packed:
            raise refusal(name, "ignores cp_size outside 'thd'. Slice freqs yourself, or upgrade")
    elif start_positions is not None and _has_early_start_positions():
        if cp_size > 1:
            raise refusal(name, "cannot combine start_positions with cp_size. Upgrade to 2.10")
        if fused and t.requires_grad:
            raise refusal(
                name, "ignores start_positions in the fused backward. Pass fused=False, or upgrade"
            )
    return call(
        name,
        t=t,
        freqs=freqs,
        tensor_format=tensor_format,
        start_positions=start_positions,
        interleaved=interleaved,
        fused=fused,
        cu_seqlens=cu_seqlens,
        cp_size=cp_size,
        cp_rank=cp_rank,
    )


def _has_early_start_positions() -> bool:
    """True from 2.3 to 2.9. The release that completed them also took them from this helper."""
    return accepts(f"{_TE}.attention.rope._apply_rotary_pos_emb_base", "start_positions")


@adapted(
    Route(
        ("get_cpu_offload_context",),
        honored={"offload_weights": "<2.3", "double_buffering": ">=2.5,<2.10"},
    )
)
def get_cpu_offload_context(
    enabled: bool = False,
    num_layers: int | None = 1,
    model_layers: int = 1,
    offload_activations: bool = True,
    offload_weights: bool = False,
    double_buffering: bool = False,
    manual_synchronization: bool = False,
    retain_pinned_cpu_buffers: bool = False,
    offload_stream: Any = None,
) -> Any:
    """A context for each layer, a function for its output, and any manual controller."""
    name = "get_cpu_offload_context"
    if not enabled:  # before 2.10, TE's function would still run the offloading handler
        idle = contextlib.nullcontext(), _unchanged
        return (*idle, None) if manual_synchronization else idle
    later_options = {
        "manual_synchronization": manual_synchronization,
        "retain_pinned_cpu_buffers": retain_pinned_cpu_buffers,
        "offload_stream": offload_stream,
    }
    # 2.10 rewrote offloading. Each of its two implementations ignores the other's options.
    if resolve(f"{_TE}.cpu_offload.NVTE_CPU_OFFLOAD_V1", False):
        if ignored := [key for key, value in later_options.items() if value]:
            raise refusal(name, f"ignores {ignored[0]!r} under NVTE_CPU_OFFLOAD_V1=1. Unset that")
    elif double_buffering and takes(name, "manual_synchronization"):
        raise refusal(
            name, "ignores 'double_buffering'. Leave it False, or set NVTE_CPU_OFFLOAD_V1=1"
        )
    # Its default turned False in 2.3, when it lost its effect.
    if (
        offload_weights
        and not inspect.signature(resolve(name)).parameters["offload_weights"].default
    ):
        raise refusal(name, "ignores 'offload_weights'. Leave it False")
    return call(
        name,
        enabled=enabled,
        num_layers=num_layers,
        model_layers=model_layers,
        offload_activations=offload_activations,
        offload_weights=offload_weights,
        double_buffering=double_buffering,
        **later_options,
    )


def _unchanged(tensor: Any) -> Any:
    return tensor


@adapted(Route(("initialize_ub",), honored={"quantization_modes": ""}))
def initialize_ub(
    shape: list[int],
    tp_size: int,
    use_fp8: bool = False,
    quantization_modes: list[Any] | None = None,
    dtype: Any = None,
    ub_cfgs: Any = None,
    bootstrap_backend: Any = None,
    with_cublasmp: bool = False,
) -> Any:
    """Set up the Userbuffers that overlap tensor-parallel communication with GEMMs.

    A mode is "fp8", "none" or a `UserBufferQuantizationMode`. `dtype` defaults to BF16.
    """
    name, modes = "initialize_ub", _buffer_modes(quantization_modes, use_fp8)
    options: dict[str, Any] = {} if dtype is None else {"dtype": dtype}
    if isinstance(ub_cfgs, list) and len(ub_cfgs) != len(modes):
        raise InvalidValue(f"Give one of ub_cfgs for each mode in {modes}; got {len(ub_cfgs)}.")
    if takes(name, "quantization_modes"):
        options["quantization_modes"] = list(map(resolve("UserBufferQuantizationMode"), modes))
    elif len(modes) > 1:
        raise refusal(name, "has buffers for one quantization mode. Pass one, or upgrade")
    else:
        options["use_fp8"] = modes == ["fp8"]
        ub_cfgs = ub_cfgs[0] if isinstance(ub_cfgs, list) else ub_cfgs
    return call(
        name,
        shape=shape,
        tp_size=tp_size,
        ub_cfgs=ub_cfgs,
        bootstrap_backend=bootstrap_backend,
        with_cublasmp=with_cublasmp,
        **options,
    )


def _buffer_modes(given: list[Any] | None, use_fp8: bool) -> list[str]:
    modes = [getattr(mode, "value", mode) for mode in given or ["fp8" if use_fp8 else "none"]]
    if any(mode not in ("fp8", "none") for mode in modes):
        raise InvalidValue(f"quantization_modes is a list of 'fp8' and 'none'; got {given!r}.")
    if use_fp8 and "fp8" not in modes:
        raise InvalidValue(f"use_fp8=True contradicts quantization_modes={given!r}. Pass only one.")
    return modes


_ALWAYS_HONORED = (
    *("inp", "target", "label_smoothing", "reduce_loss", "dist_process_group"),
    *("ignore_idx", "is_cg_capturable", "overwrite_input"),
)


@adapted(Route(("parallel_cross_entropy",), honored=dict.fromkeys(_ALWAYS_HONORED, "")))
def parallel_cross_entropy(
    inp: Any,
    target: Any,
    label_smoothing: float = 0.0,
    reduce_loss: bool = False,
    dist_process_group: Any = None,
    ignore_idx: int = -100,
    is_cg_capturable: bool = False,
    *,
    overwrite_input: bool = False,
    return_argmax: bool = False,
) -> Any:
    """Each token's loss over a vocabulary that the group shards, or their mean, of shape [1].

    It never syncs with the host, whatever `is_cg_capturable` says. With `overwrite_input`, `inp`
    must not be read after the call.
    """
    name = "parallel_cross_entropy"
    if accepts(name, "overwrite_input"):  # from 2.19
        return call(
            name,
            inp=inp.contiguous() if overwrite_input else inp,
            target=target,
            label_smoothing=label_smoothing,
            reduce_loss=reduce_loss,
            dist_process_group=dist_process_group,
            ignore_idx=ignore_idx,
            overwrite_input=overwrite_input,
            return_argmax=return_argmax,
        )
    if return_argmax:
        raise refusal(name, "has no argument 'return_argmax'. Leave it at its default, or upgrade")
    if label_smoothing and dist_process_group is not None and dist_process_group.size() > 1:
        raise refusal(name, "smooths the loss over one rank's vocabulary only. Upgrade to 2.19")

    from compat._utils.cross_entropy import cross_entropy  # which imports torch

    # Only the forward kernels are used. TE's backward takes the first token's gradient for all
    # before 2.8 and misreads a strided one before 2.11; its mean counts ignored tokens before 2.12.
    forward = f"{_TE}.triton.cross_entropy.cross_entropy_forward"
    options = (ignore_idx,) if accepts(forward, "ignore_idx") else ()
    return cross_entropy(
        lambda x, y: resolve(forward)(x, y, label_smoothing, False, dist_process_group, *options),
        inp,
        target,
        ignore_idx=ignore_idx,
        reduce_loss=reduce_loss,
        overwrite_input=overwrite_input,
        is_gradient_of_mean=bool(installed("transformer_engine", "<2.5")),
    )


@adapted(Route(("moe_permute",)))
def moe_permute(
    inp: Any,
    routing_map: Any,
    num_out_tokens: int = -1,
    max_token_num: int = -1,
    map_type: str = "mask",
) -> Any:
    """The tokens sorted by expert, and the map that `moe_unpermute` takes.

    With `num_out_tokens` at -1 or 0, no token is dropped. Counting those of a mask syncs the GPU.
    """
    is_unrouted = False
    if num_out_tokens <= 0:  # 2.15 refuses -1, and no release counts a mask's tokens
        count = int(routing_map.count_nonzero()) if map_type == "mask" else routing_map.numel()
        num_out_tokens, is_unrouted = max(count, 1), count == 0 < len(inp)
    permuted, row_id_map = call(
        "moe_permute",
        inp=inp,
        routing_map=routing_map,
        num_out_tokens=num_out_tokens,
        max_token_num=max_token_num,
        map_type=map_type,
    )
    return (permuted[:0] if is_unrouted else permuted), row_id_map
