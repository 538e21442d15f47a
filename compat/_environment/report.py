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
class FlashAttention(Package):
    """`version` is that of the module `flash_attn`. Generations 3 and 4 install beside it."""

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
    flash_attn: FlashAttention = FlashAttention("absent")
    cudnn: Version | None = None
    megatron_core: Package = Package("absent")

    @property
    def facts(self) -> dict[str, str]:
        """Equal on two machines with the same software and kinds of GPU; holds no paths."""
        return self._first_facts() | self._later_facts()

    @property
    def fingerprint(self) -> str:
        """A hash of `facts`. It starts with that of release 0.1.0, which users have stored."""
        first, later = self._first_facts(), self._later_facts()
        present = {name: fact for name, fact in later.items() if fact != "none"}
        return f"{_digest(first)}-{_digest(present)[:8]}" if present else _digest(first)

    def _first_facts(self) -> dict[str, str]:
        packages = {name: getattr(self, name) for name in ("triton", "transformers", "peft")}
        return {
            "python": str(self.python),
            "te": _spell(self.te.state, self.te.version, self.te.vendor),
            "te distributions": _spell(*_pins(self.te.distributions)),
            "torch": _spell(self.torch.state, self.torch.version, self.torch.vendor),
            **{name: _spell(package.version) for name, package in packages.items()},
            "blas": _spell(self.blas.name, self.blas.version) if self.blas else "none",
            "gpus": _spell(*sorted({f"{gpu.name} ({gpu.arch})" for gpu in self.gpus})),
        }

    def _later_facts(self) -> dict[str, str]:
        flash = self.flash_attn
        return {
            "flash-attn": _spell(flash.version, *_pins(flash.distributions)),
            "cudnn": _spell(self.cudnn),
            "megatron-core": _spell(self.megatron_core.version),
        }


def _spell(*parts: object) -> str:
    return " ".join(str(part) for part in parts if part) or "none"


def _pins(distributions: tuple[Distribution, ...]) -> list[str]:
    return [f"{part.name}=={part.version}" for part in distributions]


def _digest(facts: dict[str, str]) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]
