"""The frozen records that `probe()` returns."""

import hashlib
from dataclasses import dataclass
from typing import Literal

from packaging.version import Version

Vendor = Literal["cuda", "rocm"]
State = Literal["absent", "installed", "broken", "ready"]


@dataclass(frozen=True)
class Package:
    """One Python package. It is "installed" when it was found but importing it was not tried."""

    state: State
    version: Version | None = None
    vendor: Vendor | None = None
    problem: str | None = None
    remedy: str | None = None


@dataclass(frozen=True)
class Distribution:
    """One entry of `pip list`, with its version as spelled there."""

    name: str
    version: str


@dataclass(frozen=True)
class TransformerEngine(Package):
    distributions: tuple[Distribution, ...] = ()


@dataclass(frozen=True)
class Blas:
    name: str
    version: Version | None = None


@dataclass(frozen=True)
class Gpu:
    """`arch` is a name such as "sm_90" or "gfx950": the vendors' capability numbers collide."""

    name: str
    arch: str
    vendor: Vendor


@dataclass(frozen=True)
class Report:
    python: Version
    te: TransformerEngine
    torch: Package
    triton: Package
    transformers: Package
    peft: Package
    blas: Blas | None
    gpus: tuple[Gpu, ...]

    @property
    def facts(self) -> dict[str, str]:
        """Equal on two machines with the same software and kinds of GPU; holds no paths."""

        def spell(*parts: object) -> str:
            return " ".join(str(part) for part in parts if part) or "none"

        packages = {name: getattr(self, name) for name in ("triton", "transformers", "peft")}
        return {
            "python": str(self.python),
            "te": spell(self.te.state, self.te.version, self.te.vendor),
            "te distributions": spell(*(f"{d.name}=={d.version}" for d in self.te.distributions)),
            "torch": spell(self.torch.state, self.torch.version, self.torch.vendor),
            **{name: spell(package.version) for name, package in packages.items()},
            "blas": spell(self.blas.name, self.blas.version) if self.blas else "none",
            "gpus": spell(*sorted({f"{gpu.name} ({gpu.arch})" for gpu in self.gpus})),
        }

    @property
    def fingerprint(self) -> str:
        """A hash of `facts`."""
        return hashlib.sha256(repr(self.facts).encode()).hexdigest()[:16]
