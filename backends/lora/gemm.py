"""A dense adapter's two GEMMs and their gradients, on our kernels where those beat torch's.

    x [M, K]    lora_a [R, K]    xa [M, R]    lora_b [N, R]    out [M, N]    (M may be several dims)

R is small, so the time goes into reading and writing `out` and x's gradient. `fused_shrink` and
`fused_expand` accumulate into those in place, which saves two passes over each. `linear` is for
calls that cannot do so. Small layers are CPU-bound, so all three keep their Python to a minimum.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from compat._backends.grouped_gemm.autograd import is_plain
from compat._backends.kernels import launch
from compat._backends.kernels.configs import DENSE_LORA, next_power_of_2
from compat._backends.split_k import token_ranges, wgrad
from compat._environment.gpus import torch_gpu
from compat._registry.kernel_support import adapter_kernels_are_faster, triton_obstacles
from compat._te.weights import high_precision
from compat._utils.torch import current_device, has_storage, in_forward_ad, is_jit_tracing

_MIN_ROWS = 1024  # fewer gain too little to be worth a compile
_MAX_ROWS = 2**24  # keeps offsets into `xa` within int32
_MAX_RANK = 64
_MAX_ONE_PASS_RANK = 32  # above it, the partial sums cost more traffic than a second pass


def can_fuse(x: Tensor, lora_a: Tensor, lora_b: Tensor) -> bool:
    """Whether these are plain tensors in a call that nothing traces or transforms."""
    return is_plain(x, lora_a, lora_b) and not in_forward_ad() and not is_jit_tracing()


class _Shrink(torch.autograd.Function):
    """Returns `x` and `xa`. The base layer takes that `x`, so its dgrad comes back through here."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, lora_a: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(x if lora_a.requires_grad else None, lora_a)
        ctx.plan = plan_for(x, lora_a.shape[0])
        return x, F.linear(x, lora_a)

    @staticmethod
    def backward(ctx: Any, x_grad: Tensor, xa_grad: Tensor) -> tuple[Tensor, Tensor | None]:
        x, lora_a = ctx.saved_tensors
        if torch.is_grad_enabled():
            x_grad = x_grad + xa_grad @ lora_a
        else:
            x_grad = high_precision(x_grad).contiguous()
            _addmm_(ctx.plan, x_grad, xa_grad, lora_a, 1.0, transpose=False)
        return x_grad, None if x is None else wgrad(as_rows(xa_grad), as_rows(x))


class _Expand(torch.autograd.Function):
    """`out += scaling * xa @ lora_b.T`, for a contiguous `out` that nothing else refers to."""

    @staticmethod
    def forward(ctx: Any, out: Tensor, xa: Tensor, lora_b: Tensor, scaling: float) -> Tensor:
        ctx.save_for_backward(xa, lora_b)
        ctx.plan, ctx.scaling = plan_for(out, lora_b.shape[1]), scaling
        # Not `mark_dirty`: the base's output is a view, whose history autograd cannot rewrite.
        out = out.detach()
        _addmm_(ctx.plan, out, xa, lora_b, scaling, transpose=True)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        xa, lora_b = ctx.saved_tensors
        plan = None if torch.is_grad_enabled() else ctx.plan  # the kernels have no double backward
        return grad, *_dgrad_and_wgrad(plan, grad, xa, lora_b, ctx.scaling), None


# These skip `Function.apply`, which only prepares for the transforms that `can_fuse` rules out.
fused_shrink: Callable[..., tuple[Tensor, Tensor]] = super(torch.autograd.Function, _Shrink).apply
fused_expand: Callable[..., Tensor] = super(torch.autograd.Function, _Expand).apply


def linear(x: Tensor, weight: Tensor, out: Tensor | None = None, scaling: float = 1.0) -> Tensor:
    """`x @ weight.T`, or `out + scaling * x @ weight.T` for 2-D operands."""
    tokens = x.numel() // x.shape[-1]
    needs_wgrad = weight.requires_grad and torch.is_grad_enabled() and not in_forward_ad()
    if needs_wgrad and len(token_ranges(tokens, x.device)) > 1:
        result: Tensor = _Linear.apply(x, weight, out, scaling)  # type: ignore[no-untyped-call]
        return result
    return _Linear.forward(x, weight, out, scaling)


class _Linear(torch.autograd.Function):
    """Uses the split-K wgrad, for token counts at which cuBLAS would drop the last tokens."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, weight: Tensor, out: Tensor | None, scaling: float) -> Tensor:
        return F.linear(x, weight) if out is None else torch.addmm(out, x, weight.T, alpha=scaling)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        x, weight, _, ctx.scaling = inputs
        ctx.save_for_backward(x, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = (operand.to(grad.dtype) for operand in ctx.saved_tensors)  # as autocast did
        needs_dgrad, _, needs_out_grad, _ = ctx.needs_input_grad
        x_grad = grad @ (weight * ctx.scaling) if needs_dgrad else None
        weight_grad = wgrad(as_rows(grad), as_rows(x)) * ctx.scaling
        return x_grad, weight_grad, grad if needs_out_grad else None, None


def as_rows(tensor: Tensor) -> Tensor:
    return tensor if tensor.ndim == 2 else tensor.reshape(-1, tensor.shape[-1])


class Plan:
    """The cached kernel launches for one N (or K) and one rank, at any M."""

    def __init__(self, device: torch.device, n: int, rank: int) -> None:
        block_k = max(16, next_power_of_2(rank))
        self._configs = {
            name: config._replace(block_k=block_k) for name, config in DENSE_LORA.items()
        }
        config = self._configs["dgrad_wgrad"]
        config = self._configs["dgrad_wgrad"] = config._replace(
            block_n=config.block_n * 16 // block_k
        )
        self._device, self.n, self.rank = device, n, rank
        self.splits_n = -(-n // config.block_n)
        self.splits_m = max(1, launch.programs(config, device) // self.splits_n)
        self._launches: dict[tuple[str, tuple[Any, ...]], Callable[..., None]] = {}

    def run(self, name: str, operands: tuple[Any, ...], *constants: Any) -> None:
        if relaunch := self._launches.get((name, constants)):
            relaunch(*operands)
            return
        from compat._backends.kernels import dense_lora  # late, since Triton may be missing

        kernel, config, device = getattr(dense_lora, name), self._configs[name], self._device
        self._launches[name, constants] = launch.launch(
            kernel, config, device, operands, *constants
        )


def plan_for(tensor: Tensor, rank: int) -> Plan | None:
    """The plan for `x` or `out`, and for its gradient. None where torch's GEMMs are to run."""
    n, index = tensor.shape[-1], tensor.get_device()
    if index < 0 or not _MIN_ROWS * n <= tensor.numel() <= _MAX_ROWS * n:
        return None
    return _plan(index, tensor.dtype, n, rank) if index == current_device() else None


@functools.cache
def _plan(index: int, dtype: torch.dtype, n: int, rank: int) -> Plan | None:
    if dtype.itemsize != 2 or n % 16 or rank > _MAX_RANK:
        return None
    gpu = torch_gpu(index)
    if not adapter_kernels_are_faster(gpu) or triton_obstacles(gpu):
        return None
    return Plan(torch.device("cuda", index), n, rank)


def _addmm_(
    plan: Plan | None, out: Tensor, xa: Tensor, weight: Tensor, scaling: float, transpose: bool
) -> None:
    """`out += scaling * xa @ weight`, or `weight.T`, for a contiguous `out`."""
    if plan and _fit_kernels(out, xa, weight):
        operands = (out, xa, weight, float(scaling), out.numel() // plan.n)
        plan.run("add", operands, plan.n, plan.rank, transpose)
    else:
        as_rows(out).addmm_(as_rows(xa), weight.T if transpose else weight, alpha=scaling)


def _dgrad_and_wgrad(
    plan: Plan | None, grad: Tensor, xa: Tensor, lora_b: Tensor, scaling: float
) -> tuple[Tensor, Tensor]:
    """The gradients of `xa` and `lora_b`. The kernels get both from one pass over `grad`."""
    if plan and plan.rank <= _MAX_ONE_PASS_RANK and _fit_kernels(grad, xa, lora_b):
        n, splits_m, splits_n, rank = plan.n, plan.splits_m, plan.splits_n, plan.rank
        m, xa_grad, b_grad = grad.numel() // n, torch.empty_like(xa), torch.empty_like(lora_b)
        partials = grad.new_empty((splits_m * n + splits_n * m) * rank, dtype=torch.float32)
        plan.run("dgrad_wgrad", (grad, xa, lora_b, partials, m), n, splits_m, rank)
        operands = (partials, b_grad, xa_grad, float(scaling), m)
        plan.run("reduce_partials", operands, n, splits_m, splits_n, rank)
        return xa_grad, b_grad
    # With `beta=0` the first operand gives only the shape, and scaling costs no kernel.
    grad, xa_rows = as_rows(grad), as_rows(xa)
    xa_grad = torch.addmm(xa_rows, grad, lora_b, beta=0, alpha=scaling).view(xa.shape)
    if len(token_ranges(len(grad), grad.device)) > 1:
        return xa_grad, wgrad(grad, xa_rows) * scaling
    return xa_grad, torch.addmm(lora_b, grad.T, xa_rows, beta=0, alpha=scaling)


def _fit_kernels(out: Tensor, xa: Tensor, weight: Tensor) -> bool:
    """Checked on each call: a gradient may be traced or batched, and a saved tensor re-strided."""
    return (
        type(out) is Tensor
        and has_storage(out)
        and out.is_contiguous()
        and xa.is_contiguous()
        and weight.is_contiguous()
        and not (out.data_ptr() | xa.data_ptr() | weight.data_ptr()) % launch.TMA_ALIGNMENT
    )
