"""Finds the package to blame for a failed import, the cause, and a command that fixes it."""

import re
import shlex
import sys
from pathlib import Path

from compat._environment import symptoms
from compat._environment.distributions import Owner, installed_owners, owner_of, top_module
from compat._environment.importing import (
    WITHOUT_A_GPU,
    Failure,
    known_failure,
    module_file,
    package_directory,
)
from compat._environment.report import Package, TransformerEngine
from compat._environment.symptoms import NO_GPU, Culprit, Diagnosis, recognize, shadowed
from compat._environment.te_install import TE_MODULE, TE_PACKAGE, find_te, mixed_parts

IMPORTS_BROKEN_TE = "It imports the broken Transformer Engine"


def diagnose(package: str, failure: Failure, torch: Package) -> tuple[str, str]:
    """Return the problem, which ends with upstream's message, and a shell command that fixes it."""
    try:
        return _diagnose(package, failure, torch)
    except Exception:  # it reads an install that is known to be damaged, and `probe` never raises
        return failure.description, "pip check  # and reinstall what it names"


def _diagnose(package: str, failure: Failure, torch: Package) -> tuple[str, str]:
    imported = _imported_modules(failure)
    if torch.state == "broken" and "torch" in imported:
        return f"It needs torch, which is broken ({torch.problem})", str(torch.remedy)
    if package != TE_PACKAGE and (of_te := _failure_of_te(failure, imported)):
        problem, remedy = diagnose(TE_PACKAGE, of_te, torch)
        return f"{IMPORTS_BROKEN_TE}. {problem}", remedy

    te = find_te(torch.vendor)
    module = next(reversed(imported), package)
    lacks_gpu = failure.description.startswith(WITHOUT_A_GPU) and torch.vendor != "cuda"
    if package == TE_PACKAGE and not lacks_gpu and (mismatch := _te_mismatch(te, torch)):
        return f"It {mismatch.cause} ({failure.description})", mismatch.remedy
    culprit = symptoms.culprit_at(module, imported.get(module), te, torch)
    found = _cause(culprit, module, failure, te)
    if module == package or culprit.owner.name == owner_of(package).name:
        if not (found.cause or culprit.is_te):
            return failure.description, found.remedy
        return f"It {found.cause or 'fails to import'} ({failure.description})", found.remedy
    problem = f"It imports {culprit.owner}, which {found.cause or 'fails'} ({failure.description})"
    remedy = found.remedy
    if _is_optional(culprit.owner):
        lead = ";" if "  # " in remedy else "  #"
        remedy += f"{lead} or, if you do not use it: pip uninstall {culprit.owner.name}"
    return problem, remedy


def describe_mix(te: TransformerEngine, torch: Package) -> Diagnosis | None:
    """Diagnose parts from different releases, as left by a source build over installed wheels."""
    if parts := mixed_parts(te):
        cause = f"is a mix of different Transformer Engine builds: {parts}"
        return Diagnosis(cause, symptoms.te_remedies(te, torch).reinstall)
    return None


def _imported_modules(failure: Failure) -> dict[str, Path]:
    """The top-level modules that were being imported, with the one that failed last."""
    modules: dict[str, Path] = {}
    for file in (Path(name) for name in failure.files if not name.startswith("<")):
        is_compiled = ".so" in file.suffixes
        module = TE_PACKAGE if is_compiled and TE_PACKAGE in file.name else top_module(file)
        # For a library of the system, the package that loads it is the one that pip can change.
        is_system = is_compiled and module.startswith("lib") and not module_file(module)
        if not (is_system or module in sys.stdlib_module_names or module == "compat"):
            modules.pop(module, None)
            modules[module] = file
    return modules


def _failure_of_te(failure: Failure, imported: dict[str, Path]) -> Failure | None:
    """TE's first failure, if this one came through TE: a second import can fail differently."""
    first = known_failure(TE_MODULE)
    if TE_PACKAGE in imported:
        return first or failure
    return first if first and first.description == failure.description else None


def _te_mismatch(te: TransformerEngine, torch: Package) -> Diagnosis | None:
    """Causes found from the install itself, since their error messages vary by release."""
    if torch.state != "ready":
        remedy = torch.remedy or symptoms.INSTALL_GPU_TORCH
        return Diagnosis(f"needs torch, which is {torch.state}", remedy)
    reinstall = symptoms.te_remedies(te, torch).reinstall
    if torch.vendor not in (None, te.vendor):
        return Diagnosis(f"is built for {te.vendor} and torch for {torch.vendor}", reinstall)
    if package_directory(TE_PACKAGE) is None:
        return Diagnosis("is incomplete: its Python package is missing", reinstall)
    return None


def _cause(culprit: Culprit, module: str, failure: Failure, te: TransformerEngine) -> Diagnosis:
    """Diagnose the culprit. The cause is empty if nothing explains the failure."""
    owner, remedies = culprit.owner, culprit.remedies
    visible = shadowed(owner, module_file(module))
    if culprit.is_te and not re.search(NO_GPU, failure.description):
        visible = describe_mix(te, culprit.torch) or _only_meta_package(te, culprit)
    if found := visible or recognize(culprit, failure.description):
        return found
    if owner.installed is None and not culprit.is_te and (file := module_file(module)):
        return Diagnosis("", f"$EDITOR {shlex.quote(str(file))}  # pip did not install it")
    damaged = owner.damaged_files()
    if damaged:
        return Diagnosis(f"has a missing or altered file, {damaged[0]}", remedies.reinstall)
    if damaged is None:
        return Diagnosis("", remedies.reinstall)
    # Its files are as pip left them, so the same files would fail again.
    return Diagnosis("", remedies.rebuild if culprit.is_te else remedies.upgrade)


def _only_meta_package(te: TransformerEngine, culprit: Culprit) -> Diagnosis | None:
    directory = package_directory(TE_PACKAGE)
    folders = (directory, directory / "wheel_lib", directory.parent) if directory else ()
    has_core = any(any(folder.glob("libtransformer_engine*.so")) for folder in folders)
    if has_core or [part.name for part in te.distributions] != ["transformer-engine"]:
        return None
    cause = "is incomplete: only its empty meta package is installed"
    return Diagnosis(cause, culprit.remedies.reinstall)


def _is_optional(owner: Owner) -> bool:
    """Whether it is installed, and no other distribution requires it."""
    name = owner.name
    if owner.installed is None or name in symptoms.FROM_THE_VENDOR or name.startswith("nvidia-"):
        return False
    required = (wanted.name for other in installed_owners() for wanted in other.requirements())
    return name not in required
