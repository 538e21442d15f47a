"""Chooses a backend. Choices, errors and explanations all come from the backends' obstacles."""

import functools
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from compat._backends.grouped_gemm.backend import Backend, TakesQuantized, TakesRecipes
from compat._backends.grouped_gemm.blaslt_backend import BlasLtBackend
from compat._backends.grouped_gemm.cublaslt_grouped_backend import CublasLtGroupedBackend
from compat._backends.grouped_gemm.torch_backend import TorchBackend, uses_grouped_kernel
from compat._backends.grouped_gemm.triton_backend import TritonBackend
from compat._backends.kernels import tuned
from compat._backends.kernels.configs import TMA_ALIGNMENT
from compat._backends.kernels.launch import forget_plans, on_forget
from compat._backends.layout import Weights
from compat._backends.problem import Problem
from compat._registry import capabilities
from compat._registry.kernel_support import has_ragged_tma, tf32_is_allowed
from compat._utils.errors import Unsupported


class Preference(NamedTuple):
    """Backends from fastest to slowest. `cublaslt_grouped` is in none: only tuning picks it."""

    applies: Callable[[Problem], bool]
    order: tuple[str, ...]
    why: str


def _gflop_per_group(problem: Problem) -> float:
    return 2e-9 * problem.rows * problem.k * problem.n / max(problem.groups, 1)


def _has_few_large_experts(problem: Problem) -> bool:
    gflop = _gflop_per_group(problem)
    # Weights this small give our wgrad fewer tiles than the GPU has SMs.
    min_total = 500 if problem.groups * problem.k * problem.n < 2**22 else 4000
    return gflop >= 100 and gflop * problem.groups >= min_total and has_ragged_tma(problem.gpu)


def _is_large_and_unaligned(problem: Problem) -> bool:
    return not problem.has_aligned_rows(TMA_ALIGNMENT) and _gflop_per_group(problem) >= 2.5


_PREFERENCES = (
    Preference(lambda p: p.gpu is None, ("torch",), "there is no GPU to choose a kernel for"),
    Preference(
        lambda p: p.recipe is not None,
        ("cublaslt", "hipblaslt", "torch"),
        "BLAS multiplies in a recipe's formats, and torch only their values",
    ),
    Preference(
        lambda p: p.format is not None,
        ("triton", "cublaslt", "hipblaslt", "torch"),
        "our kernels read a quantized weight as it is stored, both ways",
    ),
    Preference(
        lambda p: p.dtype == torch.float32 and _gflop_per_group(p) >= 0.8,
        ("cublaslt", "hipblaslt", "torch", "triton"),
        "BLAS multiplies float32 fastest once a group is worth a launch of its own",
    ),
    Preference(
        _has_few_large_experts,
        ("cublaslt", "triton", "torch"),
        "with few, large experts cuBLASLt gains more than its host sync costs",
    ),
    Preference(
        _is_large_and_unaligned,
        ("cublaslt", "hipblaslt", "triton", "torch"),
        "for large groups of unaligned rows, padding for BLAS beats narrow loads",
    ),
    Preference(
        lambda p: uses_grouped_kernel(p) and not has_ragged_tma(p.gpu),
        ("torch", "triton", "cublaslt"),
        "torch has a kernel made for this GPU, and ours would be the portable one",
    ),
    Preference(
        lambda p: True,
        ("triton", "cublaslt", "hipblaslt", "torch"),
        "one launch with no host sync beats a launch for each group",
    ),
)


BACKENDS: dict[str, Backend] = {
    backend.name: backend
    for backend in (
        TritonBackend(),
        BlasLtBackend("cublaslt"),
        BlasLtBackend("hipblaslt"),
        CublasLtGroupedBackend(),
        TorchBackend(),
    )
}
BUILT_IN = tuple(BACKENDS)
# Registered backends that `auto` tries before ours, latest first.
_preferred: list[str] = []
# A backend and whether it syncs, by all that a call's choice rests on, with its rows as an octave.
_by_octave: dict[Hashable, tuple[Backend, bool]] = {}


@dataclass(frozen=True)
class Explanation:
    """`backend` would run, or is None if none can. `obstacles` is empty for each that could."""

    backend: str | None
    reason: str
    obstacles: Mapping[str, tuple[str, ...]]

    def __str__(self) -> str:
        others = (
            f"  {name}: {'; '.join(reasons) or 'could run too'}"
            for name, reasons in self.obstacles.items()
            if name != self.backend
        )
        return "\n".join((f"{self.backend or 'No backend runs'}: {self.reason}", *others))


def add_backend(backend: Backend, *, prefer: bool) -> None:
    BACKENDS[backend.name] = backend
    if prefer:
        _preferred.insert(0, backend.name)
    forget_plans()


def remove_backend(name: str) -> None:
    del BACKENDS[name]
    if name in _preferred:
        _preferred.remove(name)
    forget_plans()


def choose_for_block(problem: Problem, requested: str) -> str:
    """The expert block's backend. Fusing, which only ours can, saves more than a faster GEMM."""
    is_ours_to_choose = requested == "auto" and problem.gpu is not None
    if is_ours_to_choose and all(obstacles_of(name, problem) for name in _preferred):
        requested = "auto" if obstacles_of("triton", problem) else "triton"
    return choose(problem, requested).name


def choose_for_call(x: Tensor, weight: Weights, requested: str) -> tuple[Backend, bool]:
    """The backend, and whether it syncs. A new number of rows seldom has to be looked into."""
    key = _octave_key(x, weight, requested)
    if known := _by_octave.get(key):
        return known
    problem = Problem.of_call(x, weight)
    backend = choose(problem, requested)
    answer = backend, backend.syncs(problem)
    # Our rules are thresholds, and tuned choices hold for whole octaves, so an octave's ends speak
    # for it. A third party's rules may be anything.
    if requested in BUILT_IN or (requested == "auto" and not _preferred):
        above = 2 ** problem.rows.bit_length()
        ends = [problem._replace(rows=rows) for rows in (above // 2, above - 1)]
        answers = {(_first_that_runs(end, requested), backend.syncs(end)) for end in ends}
        if answers == {(backend.name, answer[1])}:
            _by_octave[key] = answer
    return answer


def holds_for_octave(x: Tensor, weight: Weights, requested: str, name: str) -> bool:
    """Whether that backend was found to run all calls like this one, in a graph or outside."""
    known = _by_octave.get(_octave_key(x, weight, requested))
    return known is not None and known[0].name == name and not _is_capturing()


def _octave_key(x: Tensor, weight: Weights, requested: str) -> Hashable:
    index, dtype, octave = x.get_device() if x.is_cuda else -1, x.dtype, x.shape[0].bit_length()
    shape = weight.shape if isinstance(weight, Tensor) else (len(weight), weight[0].shape)
    capturing = index >= 0 and torch.cuda.is_current_stream_capturing()
    uses_tf32 = dtype is torch.float32 and tf32_is_allowed()
    format = getattr(weight, "_format", None)
    return (index, dtype, octave, shape, format, requested, capturing, uses_tf32)


def choose(problem: Problem, requested: str) -> Backend:
    # Obstacles depend on these two settings, so they are part of the cache key.
    capturing = problem.gpu is not None and _is_capturing()
    uses_tf32 = problem.dtype == torch.float32 and tf32_is_allowed()
    return _choose(problem, requested, capturing, uses_tf32)


@functools.lru_cache(maxsize=4096)
def _choose(problem: Problem, requested: str, *_cache_key: bool) -> Backend:
    name = _first_that_runs(problem, requested)
    if name is None:
        gpu = f"{problem.gpu.name} ({problem.gpu.arch})" if problem.gpu else "a device with no GPU"
        precision = f" in {kind}" if (kind := problem.format or problem.recipe) else ""
        raise Unsupported(
            f"grouped_mm cannot multiply {problem.dtype_name} [{problem.rows}, {problem.k}] by "
            f"[{problem.groups}, {problem.k}, {problem.n}]{precision} on {gpu} with "
            f"backend={requested!r}.\n{explain(problem, requested)}\n"
            "Remove the obstacle, or pass a backend that could run."
        )
    return BACKENDS[name]


on_forget.extend([_choose.cache_clear, _by_octave.clear])
capabilities.listeners.append(forget_plans)


def explain(problem: Problem, requested: str) -> Explanation:
    name = _first_that_runs(problem, requested)
    obstacles = {other: tuple(obstacles_of(other, problem)) for other in BACKENDS}
    if requested != "auto":
        why = "it was forced" if name else f"{requested} was forced, and cannot run"
    elif name is None:
        why = "each one that `auto` considers has an obstacle"
    elif name in _preferred:
        why = "it was registered as preferred"
    elif name in _tuned_backend(problem):
        why = f"`compat tune` chose it for these sizes, in {tuned.for_gpu(problem.gpu).path}"
    else:
        _, order, why = _preference(problem)
        why = why if name == order[0] else f"{why}; it is the first of {', '.join(order)} that runs"
    if name == "triton" and _has_tuned_tiles(problem):
        why += f"; {tuned.for_gpu(problem.gpu).path} has tuned tiles for these sizes"
    return Explanation(name, why, obstacles)


def untuned_choice(problem: Problem) -> str | None:
    return next((n for n in _preference(problem).order if not obstacles_of(n, problem)), None)


def _tuned_backend(problem: Problem) -> tuple[str, ...]:
    """The backend that was chosen for the power of two below these rows, or else above."""
    if problem.gpu is None or problem.recipe or problem.is_sequence:
        return ()
    backends, above = tuned.for_gpu(problem.gpu).backends, 2 ** problem.rows.bit_length()
    key = (problem.dtype_name, problem.format, problem.groups, problem.k, problem.n)
    entry = backends.get((*key, above // 2)) or backends.get((*key, above))
    return (entry["backend"],) if entry else ()


def _has_tuned_tiles(problem: Problem) -> bool:
    """For its fprop, dgrad or wgrad, in either layout."""
    wanted = (bool(problem.format), problem.dtype.itemsize, {problem.k, problem.n}, None)
    return any(
        (kernel in ("dequant", "scaled"), itemsize, {k, n}, pairing) == wanted
        for kernel, _, itemsize, k, n, _, pairing, _ in tuned.for_gpu(problem.gpu).tiles
    )


def _preference(problem: Problem) -> Preference:
    return next(rule for rule in _PREFERENCES if rule.applies(problem))


def _first_that_runs(problem: Problem, requested: str) -> str | None:
    # Lazily, so that TE is imported only if a backend that needs it is reached.
    order: tuple[str, ...] = (requested,)
    if requested == "auto":
        order = (*_preferred, *_tuned_backend(problem), *_preference(problem).order)
    return next((name for name in order if not obstacles_of(name, problem)), None)


def obstacles_of(name: str, problem: Problem) -> list[str]:
    backend = BACKENDS.get(name)
    if backend is None:  # removed between a forward pass and its backward
        return ["it is no longer registered"]
    if problem.format and not isinstance(backend, TakesQuantized):
        return ["it takes no quantized weight"]
    if problem.recipe and not isinstance(backend, TakesRecipes):
        return ["it follows no recipe"]
    obstacles = backend.obstacles(problem)
    if problem.is_sequence and not backend.takes_sequences:
        obstacles.append("it takes only a stacked weight, and no sequence of matrices")
    if problem.gpu and backend.syncs(problem) and _is_capturing():
        obstacles.append("it reads the offsets on the host, and a CUDA graph is being captured")
    return obstacles


def _is_capturing() -> bool:
    return bool(torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())
