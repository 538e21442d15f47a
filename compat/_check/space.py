"""The installs on which a line can run: for each package, and for the vendor, a set of choices.

All the sets share one int, so that `&` and `|` combine them at once. It stands for every
combination of its choices, and for nothing if any one set is empty.
"""

from collections.abc import Mapping

from compat._registry.catalogue.queries import load

# By the names that options give them.
PACKAGES = {"te": "transformer_engine", "transformers": "transformers", "peft": "peft"}
VENDOR = "vendor"
VENDORS = {"cuda": 0b01, "rocm": 0b10, "any": 0b11}


class Space:
    def __init__(self, ranges: Mapping[str, int], vendor: str) -> None:
        """`ranges` has the releases to check, for each package that is to be checked."""
        self.ranges = ranges
        self._shifts, self._fields = {VENDOR: 0}, {VENDOR: VENDORS["any"]}
        self.all = VENDORS[vendor]
        for package, releases in ranges.items():
            shift = self._shifts[package] = max(self._fields.values()).bit_length()
            self._fields[package] = load(package).releases.all << shift
            self.all |= releases << shift

    def meet(self, first: int, second: int) -> int:
        both = first & second
        if both in (first, second):
            return both
        return both if all(both & field for field in self._fields.values()) else 0

    def choices(self, installs: int, dimension: str) -> int:
        return (installs & self._fields[dimension]) >> self._shifts[dimension]

    def only(self, installs: int, dimension: str, choices: int) -> int:
        """Those of the installs that have one of the choices."""
        kept = installs & (~self._fields[dimension] | choices << self._shifts[dimension])
        return kept if kept & self._fields[dimension] else 0

    def without(self, installs: int, dimension: str, others: int) -> int:
        return self.only(installs, dimension, ~self.choices(others, dimension))
