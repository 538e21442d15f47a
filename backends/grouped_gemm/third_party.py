"""`register_backend`: someone else's kernels, held to our contract."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, fields

import torch
from torch import Tensor

from compat._backends.grouped_gemm.backend import Backend
from compat._backends.grouped_gemm.dispatch import BACKENDS, add_backend, remove_backend
from compat._backends.grouped_gemm.groups import (
    finish_rows,
    group_sizes,
    in_whole_blocks,
    safe_ends,
    whole_block_ends,
    zero_empty_groups,
)
from compat._backends.layout import Weights
from compat._backends.problem import Problem, gpu_of
from compat._backends.split_k import is_at_risk
from compat._environment.report import Gpu
from compat._registry.kernel_support import torch_drops_split_k_tail
from compat._utils.errors import InvalidType, InvalidValue
from compat._utils.handle import Handle


@dataclass(frozen=True)
class PublicProblem:
    """What a third party is told: `rows` rows in `groups` groups, each with a `k` x `n` matrix."""

    gpu: Gpu | None
    dtype: torch.dtype
    rows: int
    groups: int
    k: int
    n: int


Kernel = Callable[[Tensor, Tensor, Tensor], Tensor]
Obstacles = Callable[[PublicProblem], Iterable[str]]


def register_backend(
    name: str,
    matmul: Kernel,
    outer: Kernel,
    *,
    obstacles: Obstacles | None = None,
    syncs: bool = True,
    prefer: bool = False,
) -> Handle:
    """Make `backend=name` available to `grouped_mm`; with `prefer`, `auto` tries it first.

    `matmul(x, weight, offs)` returns `[M,N]`. `outer(left, right, offs)` returns each group's
    `left.T @ right` as `[E,K,N]`. `offs` is valid int32, on the CPU if the backend `syncs`.
    `obstacles(problem)` lists its reasons for not running; the answer is remembered. Bias,
    gradients, empty groups and rows past the last offset are taken care of.
    """
    if not isinstance(name, str) or not name or name == "auto" or name in BACKENDS:
        raise InvalidValue(
            f"{name!r} cannot name a new backend. "
            f"Choose a string other than auto, {', '.join(BACKENDS)}."
        )
    if not (callable(matmul) and callable(outer) and (obstacles is None or callable(obstacles))):
        raise InvalidType(f"Backend {name!r}: matmul, outer and obstacles must be functions.")
    add_backend(_Registered(name, matmul, outer, obstacles, syncs), prefer=prefer)
    return Handle(lambda: remove_backend(name))


@dataclass
class _Registered(Backend):
    name: str
    _matmul: Kernel
    _wgrad: Kernel
    _obstacles: Obstacles | None
    _syncs: bool

    def obstacles(self, problem: Problem) -> list[str]:
        public = PublicProblem(*(getattr(problem, field.name) for field in fields(PublicProblem)))
        reasons = self._obstacles(public) if self._obstacles else ()
        return [reasons] if isinstance(reasons, str) else list(reasons or ())

    def syncs(self, problem: Problem) -> bool:
        return self._syncs

    def matmul(self, x: Tensor, weight: Weights, offs: Tensor, bias: Tensor | None) -> Tensor:
        assert isinstance(weight, Tensor)
        out = self._run(self._matmul, x, weight, offs, (len(x), weight.shape[2]))
        return finish_rows(out, safe_ends(x, offs), bias)

    def wgrad(self, a: Tensor, b: Tensor, offs: Tensor) -> Tensor:
        # Only a backend that knows the sizes on the host can call cuBLAS for each group.
        if self._syncs and torch_drops_split_k_tail(gpu_of(a)):
            offs = offs.cpu()
            if any(map(is_at_risk, group_sizes(offs, len(a))[:-1])):
                a, b = in_whole_blocks(safe_ends(a, offs), a, b)
                offs = whole_block_ends(offs)
        out = self._run(self._wgrad, a, b, offs, (len(offs), a.shape[1], b.shape[1]))
        return zero_empty_groups(out, safe_ends(a, offs))

    def _run(
        self, kernel: Kernel, first: Tensor, second: Tensor, offs: Tensor, shape: tuple[int, ...]
    ) -> Tensor:
        if self._syncs:
            offs = offs.cpu()
            group_sizes(offs, len(first))
        ends = offs.int() if self._syncs else safe_ends(first, offs)
        with torch.autocast(first.device.type, enabled=False):
            out = kernel(first, second, ends)
        expected = (shape, first.dtype, first.device)
        got = (tuple(out.shape), out.dtype, out.device) if isinstance(out, Tensor) else out
        if got != expected:
            raise InvalidValue(f"Backend {self.name!r} must return {expected}, and gave {got}.")
        return out.contiguous().detach()  # no view, or the caller could not change it in place
