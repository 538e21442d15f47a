"""Recognises the tensors that FSDP2 and tensor parallelism leave in a model."""

from torch import Tensor


def is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "device_mesh")  # a DTensor, without importing torch.distributed
