"""`installed`: whether a package is there and in which version, without importing it."""

import functools
import re
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from packaging.specifiers import InvalidSpecifier, Specifier
from packaging.utils import canonicalize_name
from packaging.version import Version

from compat._environment.distributions import (
    TE_NAME,
    TRITON_NAMES,
    Owner,
    installed_owners,
    owner_named,
    parse_version,
)
from compat._environment.importing import module_file, text_of
from compat._environment.te_install import TE_PACKAGE, find_te, upstream_version
from compat._utils.compiling import constant_when_compiled
from compat._utils.errors import InvalidType, InvalidValue

# The distributions of a module that is spelled otherwise. Any other is found by pip's records.
DISTRIBUTIONS = {
    "triton": TRITON_NAMES,
    "megatron.core": ("megatron-core",),
    "megatron.bridge": ("megatron-bridge",),
    "flashinfer": ("flashinfer-python",),
    "nemo": ("nemo-toolkit",),
}
_MODULES = {canonicalize_name(module): module for module in (*DISTRIBUTIONS, TE_PACKAGE)}
_VERSION_FILES = ("__init__.py", "version.py", "_version.py", "package_info.py")
# A literal `__version__`, or the parts from which Megatron and NeMo join theirs.
_DECLARATION = re.compile(
    r"""^__version__(?: *: *str)?(?: = version)? *= *["']([\w.+!-]+)["'] *(?:#.*)?$"""
    r"""|^MAJOR = (\d+)\nMINOR = (\d+)\nPATCH = (\d+)\nPRE_RELEASE = ["'](.*)["']""",
    re.MULTILINE,
)


class Install(NamedTuple):
    name: str
    version: Version | None


@dataclass(frozen=True)
class Match:
    """True or false, with the reason."""

    _is_met: bool
    reason: str

    def __bool__(self) -> bool:
        return self._is_met


def installed(package: str, specifier: str = "") -> Match:
    """Whether a package is installed in a version that meets the specifier, such as ">=2.9,<3".

    `package` is an import name or a distribution's. It is not imported, so it may be broken.
    A suffix counts only in a clause that has one of its kind: 2.9.0.dev0+abc meets ">=2.9".
    """
    return Match(*_verdict(package, specifier))


@constant_when_compiled
def _verdict(package: str, specifier: str) -> tuple[bool, str]:
    if not (isinstance(package, str) and isinstance(specifier, str)):
        raise InvalidType(
            "installed takes two strings, as in installed('torch', '>=2.8'); "
            f"got {package!r} and {specifier!r}."
        )
    return _compare(package, specifier, tuple(sys.path))


@functools.cache
def _compare(package: str, specifier: str, search_path: tuple[str, ...]) -> tuple[bool, str]:
    """`search_path` only keys the cache: launchers add Megatron's checkout to it at run time."""
    if not re.fullmatch(r"\w+([.-]\w+)*", package):
        raise InvalidValue(
            f"{package!r} is not a package's name. Give the name alone and any specifier after "
            "it, as in installed('torch', '>=2.8')."
        )
    clauses = clauses_of(specifier)
    found = find_install(package)
    if found is None:
        return False, f"{package} is not installed"
    if found.version is None:
        return not clauses, f"{found.name} is installed, but its version is unknown"
    state = f"{found.name} {found.version} is installed"
    if unmet := [str(clause) for clause in clauses if not meets(found.version, clause)]:
        return False, f"{state}, which does not meet {','.join(unmet)}"
    return True, state


def clauses_of(specifier: str) -> list[Specifier]:
    try:
        return [Specifier(clause) for clause in specifier.split(",") if clause.strip()]
    except InvalidSpecifier:
        example = f">={specifier}" if re.fullmatch(r"\d+(\.\d+)*", specifier) else ">=2.9,<3"
        raise InvalidValue(
            f"{specifier!r} is not a version specifier. Write it as for pip, such as {example!r}."
        ) from None


def meets(version: Version, clause: Specifier) -> bool:
    """Compares only the kinds of suffix that the clause has.

    AMD ships releases as ".dev0" and NVIDIA's containers as "a0", which by PEP 440 would meet
    neither ">=2.9" nor "<2.9".
    """
    bound = parse_version(clause.version)
    if clause.operator == "===" or bound is None:
        return clause.contains(version, prereleases=True)
    spelling = version.base_version
    if version.pre and bound.pre:
        spelling += "".join(map(str, version.pre))
    if version.is_postrelease and bound.is_postrelease:
        spelling += f".post{version.post}"
    if version.is_devrelease and bound.is_devrelease:
        spelling += f".dev{version.dev}"
    if version.local and bound.local:
        spelling += f"+{version.local}"
    return clause.contains(spelling, prereleases=True)


def find_install(package: str) -> Install | None:
    """The copy that an import would load, or else the distribution of that name."""
    module = _MODULES.get(canonicalize_name(package), package.replace("-", "_"))
    file = module_file(module)
    if module == TE_PACKAGE or (file and module.startswith(f"{TE_PACKAGE}.")):
        te = find_te(None)
        return None if te.state == "absent" else Install(TE_PACKAGE, te.version)
    named = list(filter(None, map(owner_named, DISTRIBUTIONS.get(module, (package,)))))
    if file:
        return _install_of(module, file, named)
    if not named:
        return None
    parse = upstream_version if TE_NAME.fullmatch(named[0].name) else parse_version
    return Install(named[0].name, parse(named[0].version))


def _install_of(module: str, file: Path, named: list[Owner]) -> Install:
    declared = _declared_version(file)
    owner = _recorder(file, named) or _recorder(file, installed_owners())
    if owner:
        # torch's metadata lacks the local part, such as "+cu130".
        is_fuller = declared.startswith(f"{owner.version}+")
        return Install(owner.name, parse_version(declared if is_fuller else owner.version))
    # A checkout, which may have moved on since an editable install or may hide pip's copy.
    owner = next((owner for owner in named if not owner.is_hidden_by(file)), Owner(module))
    if not (declared or owner.version) and (parent := module.rpartition(".")[0]):
        return find_install(parent) or Install(module, None)
    return Install(owner.name, parse_version(declared) or parse_version(owner.version))


def _recorder(file: Path, owners: list[Owner]) -> Owner | None:
    return next((owner for owner in owners if owner.has_installed(file)), None)


def _declared_version(file: Path) -> str:
    """The version that a module's source spells out, or nothing."""
    sources = map(file.with_name, _VERSION_FILES) if file.stem == "__init__" else [file]
    for source in sources:
        if source.suffix == ".py" and (found := _DECLARATION.search(text_of(source))):
            return found[1] or "{}.{}.{}{}".format(*found.groups()[1:])
    return ""
