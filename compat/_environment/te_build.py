"""Imports the installed Transformer Engine, and describes its state."""

import functools
from dataclasses import replace

from compat._environment.diagnosis import describe_mix, diagnose
from compat._environment.importing import import_failure
from compat._environment.packages import load_package, te_crashes
from compat._environment.report import TransformerEngine
from compat._environment.te_install import TE_MODULE, TE_PACKAGE, find_te

__all__ = ["TE_MODULE", "load_te"]


@functools.cache
def load_te() -> TransformerEngine:
    """Import Transformer Engine if it is there, and say how that went."""
    if (te := find_te(None)).state == "absent":
        return te
    # torch comes first: it loads pip's NCCL, which TE 2.21 needs and cannot find alone.
    torch = load_package("torch")
    te_crashes()
    failure = import_failure("torch") or import_failure(TE_MODULE)
    te = find_te(torch.vendor)
    if failure:
        problem, remedy = diagnose(TE_PACKAGE, failure, torch)
        return replace(te, state="broken", problem=problem, remedy=remedy)
    if mix := describe_mix(te, torch):
        return replace(te, state="ready", problem=f"It {mix.cause}", remedy=mix.remedy)
    return replace(te, state="ready")
