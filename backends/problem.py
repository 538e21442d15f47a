"""The sizes, dtype and GPU of a grouped GEMM: all that backends and tile configs go by."""

from typing import NamedTuple

import torch
from torch import Tensor

from compat._environment.gpus import torch_gpu
from compat._environment.report import Gpu
from compat._te.recipes import options_of, stateless_recipe_name


def gpu_of(x: Tensor) -> Gpu | None:
    return torch_gpu(x.get_device()) if x.is_cuda else None


def device_at(index: int) -> torch.device:
    """The device for which `get_device` gives this."""
    return torch.device("cpu") if index < 0 else torch.device("cuda", index)


def gpu_at(device: torch.device) -> Gpu | None:
    return torch_gpu(device.index) if device.type == "cuda" else None


class Problem(NamedTuple):
    """`rows` rows in `groups` groups, each group with a `k` x `n` matrix."""

    gpu: Gpu | None
    dtype: torch.dtype
    rows: int
    groups: int
    k: int
    n: int
    format: str | None = None  # of a quantized weight
    recipe: str | None = None  # the capability that TE's recipe needs
    options: tuple[str, ...] = ()  # of the recipe, where they spare it a known fault
    is_sequence: bool = False  # whether the weight is one tensor for each group

    @classmethod
    def of(cls, x: Tensor, groups: int, n: int) -> "Problem":
        rows, k = x.shape
        return cls(gpu_of(x), x.dtype, rows, groups, k, n)

    @classmethod
    def of_call(
        cls, x: Tensor, weight: Tensor | tuple[Tensor, ...], recipe: object = None
    ) -> "Problem":
        if isinstance(weight, Tensor):
            (groups, k, n), is_sequence = weight.shape, False
        else:
            groups, (k, n), is_sequence = len(weight), weight[0].shape, True
        format = getattr(weight, "format", None)
        name = None if recipe is None else stateless_recipe_name(recipe)
        options = () if recipe is None else options_of(recipe)
        return cls(gpu_of(x), x.dtype, x.shape[0], groups, k, n, format, name, options, is_sequence)

    @property
    def dtype_name(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    def has_aligned_rows(self, alignment: int) -> bool:
        """Whether rows of `k` and of `n` elements are whole multiples of `alignment` bytes."""
        return all(size * self.dtype.itemsize % alignment == 0 for size in (self.k, self.n))
