"""Tensors and modules that FSDP2 or tensor parallelism has sharded."""

from typing import Any

from torch import Tensor, nn

from compat._modules import unwrapped


def is_sharded(tensor: object) -> bool:
    return hasattr(tensor, "device_mesh")


def local_part(tensor: Any) -> Any:
    return tensor._local_tensor if is_sharded(tensor) else tensor


def share_of(sharded: Any, whole: Tensor) -> Tensor:
    """This rank's part of the whole, were it sharded alike, with no communication."""
    from torch.distributed.tensor import distribute_tensor

    mesh, placements = sharded.device_mesh, sharded.placements
    return distribute_tensor(whole, mesh, placements, src_data_rank=None).to_local()


def sharded_like(sharded: Any, share: Tensor) -> Tensor:
    from torch.distributed.tensor import DTensor

    layout = {"shape": sharded.shape, "stride": sharded.stride()}
    return DTensor.from_local(share, sharded.device_mesh, sharded.placements, **layout)


def copy_into(tensor: Tensor, whole: Tensor) -> None:
    """Of a sharded tensor, each rank fills its own part."""
    tensor.copy_(sharded_like(tensor, share_of(tensor, whole)) if is_sharded(tensor) else whole)


def is_fsdp_unit(module: nn.Module) -> bool:
    return hasattr(type(module), "_get_fsdp_state")


def reshard(model: nn.Module) -> None:
    """After a forward pass FSDP2 can leave copies of parameters in place, only to discard them."""
    for module in unwrapped(model).modules():
        if is_fsdp_unit(module):
            module.reshard()  # type: ignore[operator]
