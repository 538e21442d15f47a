"""Megatron's folders: a run's latest save, and what its `torch_dist` format keeps beside DCP's."""

import re
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from compat._checkpoint.io.entries import Entries
from compat._checkpoint.io.extra_state import KEY
from compat._te.fp8_state import TENSORS, Fp8State
from compat._utils.errors import InvalidValue, MissingFile, some

# A value of each such checkpoint, taken from its metadata.json, which a conversion keeps.
BACKEND_KEY = "sharded_backend"
METADATA, COMMON = "metadata.json", "common.pt"
COMMON_KEY = "common_state/shard_0_1"  # takes the place of common.pt in later releases
_TRACKER = "latest_checkpointed_iteration.txt"
_EXPERT_STATE = re.compile(rf"(.*/shard_(?:[\d.]+\.)?)(\d+)(_[\d.]+\.{KEY})")


def latest_save(folder: Path) -> Path:
    """The checkpoint that a run's folder stands for. Any other folder is returned as it is."""
    if (tracker := folder / _TRACKER).is_file():
        latest = tracker.read_text("utf-8-sig", errors="replace").strip()
        if not re.fullmatch(r"[0-9]{1,20}|release", latest):
            raise InvalidValue(
                f"{tracker} holds {latest[:20]!r}, and no iteration. Pass the iter_* folder itself."
            )
        save = folder / ("release" if latest == "release" else f"iter_{int(latest):07d}")
        if not save.is_dir():
            raise MissingFile(
                f"{tracker} names {save}, which does not exist. Pass an iter_* folder."
            )
        folder = save
    ranks = sorted(folder.glob("mp_rank_*/model_optim_rng.pt"))  # as --ckpt-format torch writes
    if len(ranks) > 1:
        raise InvalidValue(
            f"{folder} has a file for each rank: {some([path.parent.name for path in ranks], 3)}. "
            "Pass this rank's model_optim_rng.pt, or save with --ckpt-format torch_dist."
        )
    return ranks[0] if ranks else folder


def state_key(sharded_object: Any) -> str:
    """Our key for the `_extra_state` that a `ShardedObject` stands for."""
    return f"{sharded_object.unique_key.replace(f'.{KEY}/', '/')}.{KEY}"


def with_experts_own_scales(entries: Entries) -> Entries:
    """Give each expert of a grouped layer the delayed scales that TE kept for it.

    TE keeps a rank's scales expert by expert. Megatron cuts them as if they ran slot by slot, so
    each of its pieces mixes experts. The pieces are views, whose stride tells how many a rank had.
    """
    ranks: defaultdict[tuple[str, int], dict[int, str]] = defaultdict(dict)
    for key, entry in entries.items():
        if (
            isinstance(entry, Fp8State)
            and entry.tensors
            and (found := _EXPERT_STATE.fullmatch(key))
        ):
            local_experts = entry.scale("fwd").stride(0)
            if local_experts > 1:
                rank, local = divmod(int(found[2]), local_experts)
                ranks[found[1], rank][local] = key
    corrected = {}
    for keys in ranks.values():
        states = [entries[keys[local]] for local in range(len(keys))]
        if len(states) != states[0].scale("fwd").stride(0):
            raise ValueError("it lacks the FP8 state of some experts")
        by_expert = {
            name: torch.stack([getattr(state, name) for state in states], -1)
            .flatten(-2)
            .chunk(len(states), -1)
            for name in TENSORS
        }
        for local, state in enumerate(states):
            own = {name: parts[local].contiguous() for name, parts in by_expert.items()}
            corrected[keys[local]] = replace(state, **own)
    return entries | corrected
