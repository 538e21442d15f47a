"""What a load did that was more than a copy."""

from collections import defaultdict
from dataclasses import dataclass, field

from compat._checkpoint.matching import some


@dataclass(frozen=True)
class LoadReport:
    prefix: str  # where the model was found in a nested state
    ignored: list[str]  # the parts of that state beside it
    assumes_ocp: bool
    converted: dict[str, str] = field(default_factory=dict)  # by key, what became of it
    rounded: dict[str, int] = field(default_factory=dict)  # elements, from FNUZ to OCP
    missing: list[str] = field(default_factory=list)
    unexpected: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        by_change = defaultdict(list, {f"outside {self.prefix!r}, so ignored": self.ignored})
        for key, change in self.converted.items():
            by_change[change].append(key)
        by_change |= {"missing": self.missing, "unexpected": self.unexpected}
        lines = [f"{change}: {some(keys, 3)}" for change, keys in by_change.items() if keys]
        if self.rounded:
            lines.append(f"{sum(self.rounded.values()):,} elements rounded")
        if self.assumes_ocp:
            lines.append("FP8 taken to be OCP; pass fnuz=True if an MI300 wrote it")
        return "\n".join(lines) or "Loaded as it was saved."
