"""What `compat doctor` finds out, all of it in child processes."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from compat._environment.diagnosis import IMPORTS_BROKEN_TE, diagnose
from compat._environment.gpus import CHECK_THE_DRIVER, find_gpus
from compat._environment.importing import Failure, assume_failure
from compat._environment.isolation import Crash, Steps, run_steps
from compat._environment.packages import find_flash_attn, find_package, load_package, load_te
from compat._environment.report import FlashAttention, Package, Report, TransformerEngine
from compat._environment.survey import PYTHON, find_blas, find_cudnn
from compat._environment.symptoms import INSTALL_GPU_TORCH
from compat._environment.te_install import TE_MODULE
from compat._registry.capabilities import Answer, faults_on, supports
from compat._registry.capability_table import CAPABILITIES
from compat._registry.faults import Fault

# Each package's field in the report, and the module whose import can take the process down.
_MODULES = {
    "torch": "torch",
    "te": TE_MODULE,
    "triton": "triton",
    "transformers": "transformers",
    "peft": "peft",
}
# The result of a step that crashed.
_UNKNOWN = {
    "te": TransformerEngine("broken"),
    "gpus": (),
    "blas": None,
    "flash_attn": FlashAttention("broken"),
    "cudnn": None,
    "backends": {},
    "capabilities": {},
    "faults": [],
}


class Finding(NamedTuple):
    subject: str
    problem: str
    remedy: str


@dataclass(frozen=True)
class Examination:
    report: Report
    backends: dict[str, tuple[str, ...]]  # each grouped-GEMM backend's obstacles
    capabilities: dict[str, Answer]
    faults: list[Fault]  # those that apply here; they do not count as findings
    findings: list[Finding]


def examine(timeout: float) -> Examination:
    """Run every step. After a crash, a new child resumes there and skips the fatal import."""
    steps: Steps = {
        **{name: load_te if name == "te" else partial(load_package, name) for name in _MODULES},
        "gpus": find_gpus,
        "blas": find_blas,
        "flash_attn": find_flash_attn,
        "cudnn": find_cudnn,
        "megatron_core": partial(find_package, "megatron.core"),
        "backends": _backend_obstacles,
        "capabilities": _capabilities,
        "faults": _faults,
    }
    results: dict[str, Any] = {}
    fatal_imports: dict[str, Failure] = {}
    findings: list[Finding] = []
    while pending := [name for name in steps if name not in results]:
        guarded = {name: partial(_guarded, steps[name], fatal_imports) for name in pending}
        for name, result in run_steps(guarded, timeout).items():
            if not isinstance(result, Crash):
                results[name] = result
            elif name in _MODULES and _MODULES[name] not in fatal_imports:
                fatal_imports[_MODULES[name]] = Failure(result.description, files=result.files)
            else:
                finding = _unexamined(name, result, results.get("torch", Package("broken")))
                if all(finding.problem != earlier.problem for earlier in findings):
                    findings.append(finding)
                results[name] = _UNKNOWN.get(name, Package("broken"))
    backends, capabilities, faults = map(results.pop, ("backends", "capabilities", "faults"))
    report = _with_consequences_of_te(Report(python=PYTHON, **results))
    return Examination(report, backends, capabilities, faults, _findings(report) + findings)


def _unexamined(step: str, crash: Crash, torch: Package) -> Finding:
    """A finding for a crashed step. Blames the package being imported, or else the driver."""
    problem, remedy = crash.description, CHECK_THE_DRIVER
    if crash.files:
        problem, remedy = diagnose("compat", Failure(problem, files=crash.files), torch)
    return Finding(step, f"It could not be examined: {problem}", remedy)


def _guarded(step: Callable[[], Any], fatal_imports: dict[str, Failure]) -> Any:
    for module, failure in fatal_imports.items():
        assume_failure(module, failure)
    return step()


def _backend_obstacles() -> dict[str, tuple[str, ...]]:
    """Why each backend cannot run a typical BF16 grouped GEMM on the first GPU."""
    if load_package("torch").state != "ready":
        return {}
    import torch

    from compat._backends.grouped_gemm.dispatch import explain
    from compat._backends.problem import Problem

    gpus = find_gpus() if load_package("torch").vendor else ()
    problem = Problem(gpus[0] if gpus else None, torch.bfloat16, 8192, 32, k=2048, n=1536)
    return dict(explain(problem, "auto").obstacles)


def _capabilities() -> dict[str, Answer]:
    """Empty without a working TE, where one reason would repeat for all."""
    return {name: supports(name) for name in CAPABILITIES if load_te().state == "ready"}


def _faults() -> list[Fault]:
    """The faults that apply here. Without a working TE, only cuBLAS's, which affect torch too."""
    has_te = load_te().state == "ready"
    gpus = find_gpus() if has_te or load_package("torch").vendor else ()
    faults = dict.fromkeys(fault for gpu in gpus for fault in faults_on(gpu))
    return [fault for fault in faults if has_te or (fault.cublas and not fault.te)]


def _with_consequences_of_te(report: Report) -> Report:
    """PEFT imports TE, so a broken TE breaks it too. TE's own finding has the details."""
    te, peft = report.te, report.peft
    if te.state == "broken" and (peft.problem or "").startswith(IMPORTS_BROKEN_TE):
        peft = replace(peft, problem=IMPORTS_BROKEN_TE, remedy=te.remedy)
    return replace(report, peft=peft)


def _findings(report: Report) -> list[Finding]:
    packages: dict[str, Package] = {name: getattr(report, name) for name in _MODULES}
    findings = [
        Finding(name, package.problem, package.remedy)
        for name, package in packages.items()
        if package.problem and package.remedy
    ]
    if report.te.version and report.te.version.major < 2:
        problem = f"te-compat supports Transformer Engine 2.x, and this is {report.te.version}"
        findings.append(Finding("te", problem, "Upgrade it, from your GPU vendor's releases"))
    if report.gpus and report.torch.state == "ready" and report.torch.vendor is None:
        problem = f"It is a CPU build, and cannot use the {report.gpus[0].name}"
        findings.append(Finding("torch", problem, INSTALL_GPU_TORCH))
    return findings
