"""A dense adapter's two GEMMs and their gradients, on our kernels where those beat torch's.

    x [M, K]    lora_a [R, K]    xa [M, R]    lora_b [N, R]    out [M, N]    (M may be several dims)

R is small, so the time goes into reading and writing `out` and x's gradient. `fused_shrink` and
`fused_expand` accumulate into those in place, which saves two passes over each. `linear` is for
calls that cannot do so. Most small calls take `one_node` instead.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from compat._backends.grouped_gemm.autograd import is_plain
from compat._backends.kernels.configs import DENSE_LORA, TMA_ALIGNMENT, next_power_of_2
from compat._backends.kernels.launch import Launch, programs
from compat._backends.split_k import token_ranges, wgrad
from compat._environment.gpus import torch_gpu
from compat._registry.kernel_support import adapter_kernels_are_faster, triton_obstacles
from compat._te.weights import high_precision
from compat._utils.torch import in_forward_ad

_MIN_ROWS = 1024  # fewer gain too little to be worth a compile
_MAX_ROWS = 2**24  # keeps offsets into `xa` within int32
_MAX_RANK = 64
_MAX_ONE_PASS_RANK = 32  # above it, the partial sums cost more traffic than a second pass
MIN_BLOCK_RANK = 16  # of `tl.dot`
# TorchScript is being removed, and with no tracer nothing is traced.
_is_jit_tracing: Callable[[], bool] = getattr(torch.jit, "is_tracing", lambda: False)


def can_fuse(x: Tensor, lora_a: Tensor, lora_b: Tensor) -> bool:
    """Whether these are plain tensors in a call that nothing traces or transforms."""
    return is_plain(x, lora_a, lora_b) and not in_forward_ad() and not _is_jit_tracing()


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
        return grad, *dgrad_and_wgrad(plan, grad, xa, lora_b, ctx.scaling), None


fused_shrink: Callable[..., tuple[Tensor, Tensor]] = _Shrink.apply
fused_expand: Callable[..., Tensor] = _Expand.apply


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
    """The launches for one N (or K) and one rank, at any M."""

    def __init__(self, device: torch.device, n: int, rank: int) -> None:
        from compat._backends.kernels import dense_lora  # late, since Triton may be missing

        block_k = block_rank(rank)

        def launch(name: str, **constants: Any) -> Launch:
            config = DENSE_LORA[name]._replace(block_k=block_k)
            return Launch(getattr(dense_lora, name), config, device, N=n, R=rank, **constants)

        self.n, self.rank = n, rank
        self.add_a, self.add_b = launch("add", IS_B=False), launch("add", IS_B=True)
        config = DENSE_LORA["dgrad_wgrad"]
        block_n = config.block_n * MIN_BLOCK_RANK // block_k
        self.splits_n = -(-n // block_n)
        self.splits_m = max(1, programs(config, device) // self.splits_n)
        self.dgrad_wgrad = launch("dgrad_wgrad", splits_m=self.splits_m, BLOCK_N=block_n)
        self.reduce = launch("reduce_partials", splits_m=self.splits_m, splits_n=self.splits_n)


def block_rank(rank: int) -> int:
    return max(MIN_BLOCK_RANK, next_power_of_2(rank))


def plan_for(tensor: Tensor, rank: int) -> Plan | None:
    """The plan for `x` or `out`, and for its gradient. None where torch's GEMMs are to run."""
    n = tensor.shape[-1]
    if not _MIN_ROWS * n <= tensor.numel() <= _MAX_ROWS * n:
        return None
    return _plan(tensor.get_device(), tensor.dtype, n, rank)


@functools.cache
def _plan(index: int, dtype: torch.dtype, n: int, rank: int) -> Plan | None:
    device = kernel_device(index, dtype, rank, n)
    return Plan(device, n, rank) if device else None


def kernel_device(index: int, dtype: torch.dtype, rank: int, *widths: int) -> torch.device | None:
    """The GPU of this index, if our kernels are to run there at these sizes."""
    if index < 0 or dtype.itemsize != 2 or rank > _MAX_RANK or any(n % 16 for n in widths):
        return None
    gpu = torch_gpu(index)
    if not adapter_kernels_are_faster(gpu) or triton_obstacles(gpu):
        return None
    return torch.device("cuda", index)


def _addmm_(
    plan: Plan | None, out: Tensor, xa: Tensor, weight: Tensor, scaling: float, transpose: bool
) -> None:
    """`out += scaling * xa @ weight`, or `weight.T`, for a contiguous `out`."""
    if plan and fit_kernels(out, xa, weight):
        add = plan.add_b if transpose else plan.add_a
        add(out, xa, weight, float(scaling), out.numel() // plan.n)
    else:
        as_rows(out).addmm_(as_rows(xa), weight.T if transpose else weight, alpha=scaling)


def dgrad_and_wgrad(
    plan: Plan | None, grad: Tensor, xa: Tensor, lora_b: Tensor, scaling: float
) -> tuple[Tensor, Tensor]:
    """The gradients of `xa` and `lora_b`. The kernels get both from one pass over `grad`."""
    if plan and plan.rank <= _MAX_ONE_PASS_RANK and fit_kernels(grad, xa, lora_b):
        n, splits_m, splits_n, rank = plan.n, plan.splits_m, plan.splits_n, plan.rank
        m, xa_grad, b_grad = grad.numel() // n, torch.empty_like(xa), torch.empty_like(lora_b)
        partials = grad.new_empty((splits_m * n + splits_n * m) * rank, dtype=torch.float32)
        plan.dgrad_wgrad(grad, xa, lora_b, partials, m)
        plan.reduce(partials, b_grad, xa_grad, float(scaling), m)
        return xa_grad, b_grad
    # With `beta=0` the first operand gives only the shape, and scaling costs no kernel.
    grad, xa_rows = as_rows(grad), as_rows(xa)
    xa_grad = torch.addmm(xa_rows, grad, lora_b, beta=0, alpha=scaling).view(xa.shape)
    if len(token_ranges(len(grad), grad.device)) > 1:
        return xa_grad, wgrad(grad, xa_rows) * scaling
    return xa_grad, torch.addmm(lora_b, grad.T, xa_rows, beta=0, alpha=scaling)


def fit_kernels(first: Tensor, *others: Tensor) -> bool:
    """Checked on each call: a gradient may be traced or batched, and a saved tensor re-strided."""
    if type(first) is not Tensor:
        return False
    try:
        for tensor in (first, *others):
            if tensor.data_ptr() % TMA_ALIGNMENT or not tensor.is_contiguous():
                return False
    except RuntimeError:  # a batched tensor has no storage
        return False
    return True
