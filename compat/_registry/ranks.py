"""`compare_ranks`: finds the node of a job that differs from the others."""

import socket
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from compat._environment.packages import require_torch
from compat._environment.survey import probe
from compat._registry.capabilities import supports
from compat._registry.capability_table import CAPABILITIES


@dataclass(frozen=True)
class Difference:
    """The ranks that have another value for one fact than most ranks have."""

    fact: str
    usual: str
    value: str
    ranks: tuple[int, ...]
    hosts: tuple[str, ...]

    def __str__(self) -> str:
        ranks = f"rank{'s' * (len(self.ranks) > 1)} {', '.join(map(str, self.ranks))}"
        hosts = ", ".join(self.hosts)
        return f"{self.fact} is {self.value} on {ranks} ({hosts}), and usually {self.usual}"


def compare_ranks(group: Any = None) -> list[Difference]:
    """What differs in the ranks' fingerprints and capabilities; empty if nothing does.

    A collective: every rank of the group must call it, and all get the same list.
    """
    require_torch("compat.compare_ranks")
    import torch.distributed as distributed

    if not (distributed.is_available() and distributed.is_initialized()):
        return []
    answers = {name: "supported" if supports(name) else "unsupported" for name in CAPABILITIES}
    own = (distributed.get_rank(), socket.gethostname(), probe().facts | answers)
    gathered: list[Any] = [None] * distributed.get_world_size(group)
    distributed.all_gather_object(gathered, own, group)
    return differences(gathered)


def differences(gathered: list[tuple[int, str, dict[str, str]]]) -> list[Difference]:
    """Compare the `(rank, host, facts)` that each rank sent."""
    found = []
    for fact in dict.fromkeys(fact for _, _, facts in gathered for fact in facts):
        holders: dict[str, dict[int, str]] = defaultdict(dict)
        for rank, host, facts in gathered:
            holders[facts.get(fact, "unknown")][rank] = host
        usual, *others = sorted(holders, key=lambda value: -len(holders[value]))
        for value in others:
            hosts = tuple(dict.fromkeys(holders[value].values()))
            found.append(Difference(fact, usual, value, tuple(holders[value]), hosts))
    return found
