"""`python -m tests.checkpoint.record FOLDER` adds the installed TE's checkpoints. Needs a GPU.

For each case: what `torch.save` writes, the portable form, and the values that TE held.
"""

import os
import sys
from pathlib import Path

import torch
from safetensors.torch import save_file

import compat
from compat._selftest.cases.checkpoints import held_by
from compat._selftest.cases.recipes import forget_other_models
from tests.checkpoint import microscaled
from tests.checkpoint.cases import CASES, Grouped, has_grouped_weights


def record_hooked(file):
    """The state dict that our hooks give."""
    if not file.exists():
        model = CASES["delayed-fp8weights"].used(seed=0)
        with compat.install_state_dict_hooks(model, amax_history_len=4):
            save_file(model.state_dict(), file)
        save_file(held_by(model), file.with_suffix(".expected.safetensors"))


def record(folder):
    os.environ["NVTE_GROUPED_LINEAR_SINGLE_PARAM"] = "1"
    version = compat.probe().te.version.base_version
    for name, case in CASES.items():
        if case.model is Grouped and not has_grouped_weights():
            continue
        model = case.used(seed=0)
        raw = folder / f"te{version}-{name}.pt"
        if raw.exists():  # a recording stays as it is, and the portable form is made from it
            compat.load_checkpoint(model, raw)
        else:
            torch.save(model.state_dict(), raw)
            save_file(held_by(model), raw.with_suffix(".expected.safetensors"))
        if not raw.with_suffix(".portable").exists():
            compat.save_checkpoint(model, raw.with_suffix(".portable"))
        forget_other_models()
    record_hooked(folder / f"hooked-te{version}.safetensors")
    if not (raw := folder / f"microscaled-te{version}.pt").exists():
        forms = microscaled.every_form()
        torch.save({name: tensor for name, (tensor, _) in forms.items()}, raw)
        expected = {name: values for name, (_, values) in forms.items()}
        save_file(expected, raw.with_suffix(".expected.safetensors"))


if __name__ == "__main__":
    record(Path(sys.argv[1]))
