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
    def fingerprint(self) -> str:
        """Equal on two machines with the same software and kinds of GPU; holds no paths."""
        packages = (self.te, self.torch, self.triton, self.transformers, self.peft)
        facts = (
            self.python,
            [(package.version, package.vendor) for package in packages],
            (self.te.state, self.torch.state, self.te.distributions),
            self.blas,
            sorted({(gpu.arch, gpu.name) for gpu in self.gpus}),
        )
        return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]
