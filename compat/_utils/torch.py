"""Every private function of torch that we call, each beside a fallback for when it is gone.

Where torch has no public equivalent, the fallback gives the answer that leads down the safe path.
"""

import pkgutil
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd import forward_ad

from compat._utils.errors import Unsupported

_Value = TypeVar("_Value")
FALLBACKS: dict[str, Any] = {}  # by the private path


def _private(path: str, fallback: _Value) -> _Value:
    """Return torch's object at `path`, or the fallback. Unwrapped, so calls cost nothing extra."""
    FALLBACKS[path] = fallback
    try:
        return cast(_Value, pkgutil.resolve_name(path))
    except (ImportError, AttributeError):
        return fallback


def _public_grouped_mm(a: Tensor, b: Tensor, offs: Tensor) -> Tensor:
    return F.grouped_mm(a, b, offs=offs)


def _world_store() -> Any:
    return cast(Any, dist.group.WORLD).get_group_store()


def _leaves(tree: Any) -> list[Any]:
    if isinstance(tree, dict):
        tree = list(tree.values())
    if isinstance(tree, list | tuple):
        return [leaf for child in tree for leaf in _leaves(child)]
    return [tree]


def _map_only(kind: type, function: Callable[[Any], Any], tree: Any) -> Any:
    if isinstance(tree, dict):
        return {key: _map_only(kind, function, child) for key, child in tree.items()}
    if isinstance(tree, list | tuple):
        children = [_map_only(kind, function, child) for child in tree]
        return getattr(tree, "_make", type(tree))(children)
    return function(tree) if isinstance(tree, kind) else tree


def _no_wrapper_subclasses(*_: Any, **__: Any) -> Any:
    raise Unsupported(
        f"torch {torch.__version__} cannot make a quantized weight. Upgrade te-compat."
    )


# With a public equivalent.
current_device = _private("torch._C:_cuda_getDevice", torch.cuda.current_device)
grouped_mm = _private("torch:_grouped_mm", _public_grouped_mm)
default_store = _private("torch.distributed.distributed_c10d:_get_default_store", _world_store)
tree_leaves = _private("torch.utils._pytree:tree_leaves", _leaves)
tree_map_only = _private("torch.utils._pytree:tree_map_only", _map_only)
disabled_torch_function = _private(
    "torch._C:_disabled_torch_function_impl", cast(Any, nn.Parameter.__torch_function__)
)
NORMS_WITH_STATISTICS: Any = _private(
    "torch.nn.modules.batchnorm:_NormBase",
    tuple(cls for name, cls in vars(nn).items() if "BatchNorm" in name or "InstanceNorm" in name),
)

# Without one. The fallbacks are safe but slower: calls go through the registered operators, and
# backward passes allocate instead of reusing saved tensors.
dispatch_mode_count: Callable[[], int] = _private("torch._C:_len_torch_dispatch_stack", lambda: 1)
in_functorch_transform: Callable[[], bool] = _private(
    "torch._C:_are_functorch_transforms_active", lambda: True
)
backward_retains_graph: Callable[[], bool] = _private(
    "torch._C:_autograd._get_current_graph_task_keep_graph", lambda: True
)
without_dispatch_modes: Any = _private(
    "torch.utils._python_dispatch:_disable_current_modes", nullcontext
)
correct_aliasing: Callable[..., Any] = _private(
    "torch.utils._python_dispatch:return_and_correct_aliasing", lambda op, args, kwargs, out: out
)
make_wrapper_subclass = _private("torch:Tensor._make_wrapper_subclass", _no_wrapper_subclasses)

# These only serve warnings. Without them, a warning comes late or not at all.
next_sequence_nr: Callable[[], int] = _private("torch._C:_autograd._get_sequence_nr", lambda: 0)
active_ddp: Callable[[], Any] = _private(
    "torch.nn.parallel:DistributedDataParallel._get_active_ddp_module", lambda: None
)
_current_node: Callable[[], Any] = _private("torch._C:_current_autograd_node", lambda: None)
_graph_task_id: Callable[[], int] = _private("torch._C:_current_graph_task_id", lambda: -1)
_queue_callback: Callable[[Any], None] = _private(
    "torch.autograd:Variable._execution_engine.queue_callback", lambda callback: None
)


def direct_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without its Python, which only prepares for functorch's transforms."""
    apply: Callable[..., Any] = getattr(
        super(torch.autograd.Function, function), "apply", function.apply
    )
    return apply


def backward_sequence_nr() -> int | None:
    """The sequence number that the running autograd node got in the forward pass."""
    return getattr(_current_node(), "_sequence_nr", lambda: None)()


def call_after_backward(callback: Callable[[], None]) -> None:
    """Queue the callback for the end of the running backward pass, if there is one."""
    if _graph_task_id() != -1:
        _queue_callback(callback)


def in_forward_ad() -> bool:
    return bool(getattr(forward_ad, "_current_level", 0) >= 0)


def reduced_parameters(ddp: Any) -> list[Tensor]:
    """The parameters whose gradients DDP reduces: those that trained when it was built."""
    if not hasattr(ddp.reducer, "_get_zeros_like_grad_buckets"):
        return list(ddp.parameters())
    return [p for bucket in ddp.reducer._get_zeros_like_grad_buckets() for p in bucket.parameters()]


def local_tensor(dtensor: Any) -> Any:
    """A DTensor's local shard, without the view and autograd node that `to_local` makes."""
    return dtensor._local_tensor if hasattr(dtensor, "_local_tensor") else dtensor.to_local()


def follow_new_parameters(unit: Any, module: nn.Module) -> None:
    """Make an FSDP2 unit take the module's present parameters, and drop the buffers of the old.

    Without these fields, it still takes those that are set before its first forward pass.
    """
    state = unit._get_fsdp_state()
    groups = vars(state).get("_fsdp_param_groups", [vars(state).get("_fsdp_param_group")])
    for param in (param for group in groups for param in getattr(group, "fsdp_params", ())):
        if param._module_info.module is module:
            param.reset_sharded_param()
            param._init_extensions()
            param.all_gather_outputs = []
            vars(param).pop("_unsharded_param", None)


# Only ever reached from these operators themselves, so it needs no fallback.
functional_collectives: Any = torch.ops._c10d_functional
