"""One layer's adapter settings."""

import math
from dataclasses import dataclass
from numbers import Integral, Real

from compat._errors import InvalidValue


@dataclass(frozen=True)
class Settings:
    r: int
    alpha: float
    dropout: float = 0.0
    rslora: bool = False

    def __post_init__(self) -> None:
        if not _is(self.r, Integral) or self.r < 1:
            raise InvalidValue(f"The rank r must be a whole number from 1, not {self.r!r}.")
        if not _is(self.alpha, Real) or not math.isfinite(self.alpha):
            raise InvalidValue(f"alpha must be a finite number, not {self.alpha!r}.")
        if not _is(self.dropout, Real) or not 0 <= self.dropout < 1:
            raise InvalidValue(f"Dropout must be at least 0 and below 1, not {self.dropout!r}.")
        if not isinstance(self.rslora, bool):
            raise InvalidValue(f"rslora must be True or False, not {self.rslora!r}.")

    @property
    def scale(self) -> float:
        return self.alpha / (math.sqrt(self.r) if self.rslora else self.r)


def _is(value: object, kind: type) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool)
