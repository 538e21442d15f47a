"""`low_memory_resume`."""

import warnings
from collections.abc import Iterable

from torch import nn
from torch.optim import Optimizer

from compat._checkpoint.files.entries import under
from compat._checkpoint.files.opening import PathLike, open_checkpoint
from compat._checkpoint.load_report import LoadReport
from compat._checkpoint.loading import ModelLoad
from compat._checkpoint.matching import find_prefix
from compat._checkpoint.optimizer_state import FIRST_GROUP, OptimizerLoad
from compat._checkpoint.overflow import overflow_warning
from compat._errors import InvalidType
from compat._sharding import reshard


def low_memory_resume(
    model: nn.Module,
    optimizer: Optimizer,
    path: PathLike,
    *,
    strict: bool = True,
    prefix: str | None = None,
    optimizer_path: PathLike | None = None,
    optimizer_prefix: str | None = None,
    fnuz: bool | None = None,
    allow: str | Iterable[str] = (),
) -> LoadReport:
    """Restore a model and its optimiser through the CPU, so that the GPU never holds either twice.

    The checkpoint is a nested state with both state dicts in it, under any keys, unless the
    optimiser's is at `optimizer_path`. The rest is as for `load_checkpoint`.
    """
    if not isinstance(optimizer, Optimizer):
        raise InvalidType(f"Pass a torch.optim.Optimizer, not a {type(optimizer).__name__}.")
    reshard(model)
    opened = open_checkpoint(path, fnuz, allow)
    saved = (
        opened if optimizer_path is None else open_checkpoint(optimizer_path, fnuz, allow)
    ).entries
    found = find_prefix({FIRST_GROUP: 0}, saved, optimizer_prefix, "optimizer_prefix")
    of_optimizer = OptimizerLoad(model, optimizer, under(saved, found))
    if optimizer_path is None:
        beside = {key: each for key, each in saved.items() if not key.startswith(f"{found}.")}
        opened = opened._replace(entries=beside)
    of_model = ModelLoad(model, opened, strict, prefix)
    overflows = {f"{found}.{key}".lstrip("."): why for key, why in of_optimizer.overflows.items()}
    of_model.report.converted.update(overflows)
    for message in (*of_model.warnings, *overflow_warning(overflows)):
        warnings.warn(message, stacklevel=2)
    of_model.apply()
    of_optimizer.apply()
    return of_model.report
