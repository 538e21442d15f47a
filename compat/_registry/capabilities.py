"""`supports`, `require` and `override`: what Transformer Engine can do on this GPU."""

import os
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass

from packaging.version import Version

from compat._environment.gpus import current_gpu
from compat._environment.importing import Failure
from compat._environment.packages import load_te
from compat._environment.report import Gpu
from compat._environment.survey import find_blas
from compat._registry.capability_table import CAPABILITIES, Capability
from compat._registry.faults import FAULTS, SOUND_CUBLAS, Fault
from compat._registry.keywords import accepts
from compat._registry.symbols import resolve
from compat._utils.compiling import constant_when_compiled
from compat._utils.errors import InvalidType, InvalidValue, Unavailable, Unsupported, did_you_mean
from compat._utils.handle import Handle

# Latest last. Each is a separate object, so that they can be undone in any order.
_overrides: list[dict[str, bool]] = []
# Called whenever the overrides change, to clear choices cached from earlier answers.
listeners: list[Callable[[], object]] = []


@dataclass(frozen=True)
class Answer:
    """True or false, with the reason. `caveats` are known faults that hit only some uses."""

    supported: bool
    reason: str
    caveats: tuple[str, ...] = ()

    def __bool__(self) -> bool:
        return self.supported


def supports(capability: str) -> Answer:
    """Whether Transformer Engine can do this on the current GPU, and why or why not."""
    check_capability(capability)
    forced = _forced_answer(capability)
    if forced is not None:
        return Answer(forced, _forced_reason(forced))
    return Answer(*_examine(capability))


def require(capability: str) -> None:
    """Raise, with the reason, unless `supports(capability)`."""
    answer = supports(capability)
    if not answer:
        raise Unsupported(
            f"{capability} is not supported here: {answer.reason}. Run `compat doctor` for what "
            f"is, or compat.override({capability}=True) if you know better."
        )


def override(**answers: bool) -> Handle:
    """Force the answer that `supports` and the backends get for these capabilities."""
    for capability, answer in answers.items():
        check_capability(capability)
        if not isinstance(answer, bool):
            raise InvalidType(f"Override {capability} with True or False; got {answer!r}.")
    _set_overrides([*_overrides, answers])
    return Handle(lambda: _set_overrides([other for other in _overrides if other is not answers]))


def _forced_answer(capability: str) -> bool | None:
    for answers in reversed(_overrides):
        if capability in answers:
            return answers[capability]
    return None


def check_capability(name: str) -> None:
    if not isinstance(name, str) or name not in CAPABILITIES:
        raise InvalidValue(
            f"There is no capability {name!r}.{did_you_mean(str(name), CAPABILITIES)} "
            f"They are {', '.join(CAPABILITIES)}."
        )


def _set_overrides(overrides: list[dict[str, bool]]) -> None:
    _overrides[:] = overrides
    for listener in listeners:
        listener()


@constant_when_compiled
def _examine(capability: str) -> tuple[bool, str, tuple[str, ...]]:
    try:
        gpu = current_gpu()
    except Exception as error:
        return False, f"torch cannot query its GPU ({Failure.of(error).description})", ()
    found = obstacles(capability, gpu)
    if found or gpu is None:
        return False, "; ".join(found), ()
    caveats = tuple(fault.summary for fault in faults_on(gpu) if fault.capability == capability)
    return True, f"Transformer Engine {load_te().version} runs it on {gpu.arch}", caveats


def obstacles(
    capability: str,
    gpu: Gpu | None,
    dtype: str = "",
    weight: tuple[int, ...] = (),
    options: Collection[str] = (),
) -> list[str]:
    """Why the capability cannot be used; empty if it can.

    A GEMM's dtype, weight shape and recipe options decide which partial faults count.
    """
    forced = _forced_answer(capability)
    if forced is False:
        return [_forced_reason(forced)]
    if unusable := _te_obstacles(gpu):
        return unusable
    if forced or gpu is None:
        return []
    row = CAPABILITIES[capability]
    faults = (
        fault.summary
        for fault in faults_on(gpu)
        if fault.capability == capability and fault.hits(dtype, weight, options)
    )
    of_machine = gpu_obstacles(row, gpu) or _setup_obstacles(row, gpu)  # no setup fixes a GPU
    found = [*_build_obstacles(row), *of_machine, *faults]
    # TE caches its verdict, so ask it last, when any environment variable it needs is set.
    return found or _verdict_of_te(row)


def faults_on(gpu: Gpu) -> list[Fault]:
    """The known faults of the installed TE and the loaded cuBLAS on this GPU."""
    te, cublas = load_te().version, _blas_version()
    return [fault for fault in FAULTS if fault.affects(te, gpu, cublas)]


def gpu_obstacles(row: Capability, gpu: Gpu) -> list[str]:
    if row.vendor not in (None, gpu.vendor):
        return [f"it needs an {'AMD' if row.vendor == 'rocm' else 'NVIDIA'} GPU"]
    if gpu.vendor == "cuda" and int(re.sub(r"\D", "", gpu.arch)) < row.min_sm:
        return [f"it needs sm_{row.min_sm} or later, and the GPU is {gpu.arch}"]
    if gpu.arch.startswith(row.excluded_archs):
        return [f"{gpu.arch} has no hardware for it"]
    if row.min_cublas is not None and gpu.arch not in row.min_cublas:
        return [f"cuBLASLt has no grouped kernel for {gpu.arch}"]
    return []


def _blas_version() -> Version | None:
    blas = find_blas()
    return blas.version if blas else None


def _forced_reason(answer: bool) -> str:
    return f"compat.override switched it {'on' if answer else 'off'}"


def _te_obstacles(gpu: Gpu | None) -> list[str]:
    te = load_te()
    if te.state == "absent":
        return ["Transformer Engine is not installed"]
    if te.state == "broken":
        return [f"Transformer Engine is broken. {te.problem}. To fix it: {te.remedy}"]
    if gpu is None:
        return ["it needs a GPU, and torch sees none"]
    return [] if te.vendor == gpu.vendor else [f"Transformer Engine is built for {te.vendor}"]


def _build_obstacles(row: Capability) -> list[str]:
    for name, keyword in row.needs:
        try:
            resolve(name)
        except Unavailable as error:
            return [str(error).removesuffix(".")]
        if keyword and not accepts(name, keyword):
            return [f"{name} in Transformer Engine {load_te().version} takes no {keyword!r}"]
    return []


def _setup_obstacles(row: Capability, gpu: Gpu) -> list[str]:
    if gpu.vendor == "rocm" and row.rocm_env_var and os.getenv(row.rocm_env_var, "0") == "0":
        return [f"AMD's build needs {row.rocm_env_var}=1 in the environment"]
    if minimum := (row.min_cublas or {}).get(gpu.arch):
        loaded = _blas_version()
        if loaded is None or loaded < Version(minimum):
            return [
                f"it needs cuBLAS {minimum} on {gpu.arch}, and {loaded} is loaded; install "
                f"{SOUND_CUBLAS} or later, since those before it have known faults"
            ]
    return []


def _verdict_of_te(row: Capability) -> list[str]:
    check = resolve(row.check, None) if row.check else None
    try:
        is_supported, reason = check() if check else (True, "")
    except Exception as error:
        return [f"Transformer Engine's {row.check} fails ({Failure.of(error).description})"]
    return [] if is_supported else [f"Transformer Engine refuses it: {reason}".removesuffix(".")]
