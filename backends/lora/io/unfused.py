"""Between our model's adapters and those of the same model with separate layers and other names."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from compat._backends.lora.adapter import Settings
from compat._backends.lora.io.shards import rows_of
from compat._backends.lora.io.storage import Pair
from compat._backends.lora.sites import PLAIN_KEY, Site, parts_of
from compat._backends.lora.targets import by_ending, endings_of
from compat._backends.lora.tensor_parallel import whole_shape
from compat._utils.errors import InvalidType, InvalidValue, did_you_mean

Layout = str | Sequence[str] | Mapping[str, int]
Layouts = Mapping[str, Layout]
_EXPERT = "{}"


class Piece(NamedTuple):
    """One of the layers that a weight stands for."""

    names: tuple[str, ...]  # one for each expert, if the weight has experts
    rows: Tensor


class Unfused:
    def __init__(self, layouts: Layouts, sites: Mapping[str, Site]) -> None:
        _require_valid(layouts, sites)
        self._layouts, self._sites = layouts, sites
        self._renames = {key: new for key, new in layouts.items() if isinstance(new, str)}

    @property
    def has_single_experts(self) -> bool:
        layouts = ([names] if isinstance(names, str) else names for names in self._layouts.values())
        return any(_EXPERT in name for names in layouts for name in names)

    def renamed(self, name: str) -> str:
        """From the left, each longest run of dotted parts that has a new name is replaced."""
        parts, result = name.split(".") if name else [], []
        while parts:
            runs = (".".join(parts[:length]) for length in range(len(parts), 0, -1))
            run = next((run for run in runs if run in self._renames), parts[0])
            result.append(self._renames.get(run, run))
            del parts[: run.count(".") + 1]
        return ".".join(result)

    def stacked(self) -> dict[str, str]:
        """Our names for the other model's weights that hold all experts."""
        return {self.renamed(name): name for name in self._sites if self._is_stacked(name)}

    def is_stated(self, name: str) -> bool:
        """Whether the site is a linear layer's weight that has a place in the other model."""
        site = self._sites[name]
        if site.kind is None or self._is_stacked(name) or (parts_of(site.module) and not site.part):
            return False
        return site.key == PLAIN_KEY or self._key_for(name) is not None

    def sites(self) -> dict[str, Site]:
        """The other model's, as far as their names and kinds go."""
        theirs: dict[str, Site] = {}
        for name, site in self._sites.items():
            if self.is_stated(name):
                layers = (each for piece in self.pieces(name) for each in piece.names)
                theirs |= dict.fromkeys(layers, Site(site.module))
            else:
                theirs.setdefault(self.renamed(name), site)
        return theirs

    def pieces(self, name: str) -> list[Piece]:
        if not self.is_stated(name):
            raise InvalidValue(
                f"`unfused` has no entry for {name!r}, in a {self._sites[name].kind}. "
                "Name the layers that its rows stand for."
            )
        *experts, outputs, _ = whole_shape(self._sites[name])
        key = self._key_for(name) or ""
        layout = self._layouts.get(key, "")
        if isinstance(layout, str):
            runs = {self.renamed(name): outputs}
        else:
            prefix = name.removesuffix(key)
            prefix = prefix and f"{self.renamed(prefix[:-1])}."
            runs = {prefix + each: size for each, size in self._runs(name, layout).items()}
        if outputs % (period := sum(runs.values())):
            raise InvalidValue(
                f"`unfused` gives {name!r} runs of {list(runs.values())} rows, which do not fill "
                f"its {outputs}. Give each layer's rows, or its rows in one group of heads."
            )
        if any((_EXPERT in each) != bool(experts) for each in runs):
            raise InvalidValue(
                f"In `unfused`, several names for a GroupedLinear hold {_EXPERT} for the expert's "
                f"number, and no others do. {name!r} has {list(runs)}."
            )
        self._require_agreement(name, list(runs.values()))
        rows = torch.arange(outputs, device="cpu").view(-1, period).split(list(runs.values()), 1)
        numbers = [str(number) for number in range(math.prod(experts))]
        return [
            Piece(tuple(each.replace(_EXPERT, number) for number in numbers), own.flatten())
            for each, own in zip(runs, rows, strict=True)
        ]

    def split(self, name: str, pair: Pair) -> dict[str, Pair]:
        """Each layer gets the same A, and its own rows of B."""
        a, b = (each if each.ndim == 3 else each[None] for each in pair)
        return {
            layer: (a[expert], b[expert, piece.rows])
            for piece in self.pieces(name)
            for expert, layer in enumerate(piece.names)
        }

    def joined(
        self, name: str, pairs: Mapping[str, Pair], settings: Mapping[str, Settings]
    ) -> tuple[Pair, Settings]:
        """The same update as one adapter. The ranks of layers whose A differs add up."""
        shape = whole_shape(self._sites[name])
        blocks: list[tuple[Tensor, Tensor]] = []
        pieces = [each for each in self.pieces(name) if not pairs.keys().isdisjoint(each.names)]
        stacks = [_over_experts(piece, shape[-1], pairs, settings) for piece in pieces]
        usual = max((each for *_, each in stacks), key=lambda each: abs(each.scale))
        for piece, (a, b, own) in zip(pieces, stacks, strict=True):
            wide = next((wide for seen, wide in blocks if torch.equal(seen, a)), None)
            if wide is None:
                blocks.append((a, wide := b.new_zeros(len(b), shape[-2], own.r)))
            wide[:, piece.rows] = b * (own.scale / usual.scale if usual.scale else 1)
        a, b = torch.cat([a for a, _ in blocks], 1), torch.cat([b for _, b in blocks], 2)
        growth = a.shape[1] / usual.r
        alpha = usual.alpha * (math.sqrt(growth) if usual.rslora else growth)
        pair = (a, b) if len(shape) == 3 else (a[0], b[0])
        return pair, replace(usual, r=a.shape[1], alpha=alpha)

    def _is_stacked(self, name: str) -> bool:
        site, layout = self._sites[name], self._layouts.get(self._key_for(name) or "")
        if site.kind == "te.GroupedLinear":
            return isinstance(layout, str) and _EXPERT not in layout
        return site.kind == "experts" and bool(site.part)

    def _own_runs(self, name: str) -> list[int]:
        """As the module tells them, over all ranks."""
        site, rows = self._sites[name], rows_of(name, self._sites)
        ranks = 1 if rows.repeats else whole_shape(site)[-2] // site.shape[-2]
        return [size * ranks for size in rows.runs]

    def _require_agreement(self, name: str, runs: list[int]) -> None:
        site, rows, own = self._sites[name], rows_of(name, self._sites), self._own_runs(name)
        if runs == own:
            return
        if rows.repeats and sum(own) < whole_shape(site)[-2]:
            raise InvalidValue(
                f"`unfused` gives {name!r} runs of {runs} rows, and its attention interleaves runs "
                f"of {own}. Give a list of {len(own)} names."
            )
        if len(runs) > 1 and len(own) == 1 and site.shape[-2] % sum(runs):
            raise InvalidValue(
                f"`unfused` gives {name!r} runs of {runs} rows, and each of its ranks holds "
                f"{site.shape[-2]}. State the runs as one rank holds them."
            )

    def _key_for(self, name: str) -> str | None:
        return next((ending for ending in endings_of(name) if ending in self._layouts), None)

    def _runs(self, name: str, layout: Sequence[str] | Mapping[str, int]) -> Mapping[str, int]:
        if isinstance(layout, Mapping):
            return layout
        own = self._own_runs(name)
        if len(layout) != len(own):
            raise InvalidValue(
                f"`unfused` names {len(layout)} layers for {name!r}, whose module tells of "
                f"{len(own)}. State their rows, as in {{{layout[0]!r}: ROWS, ...}}."
            )
        return dict(zip(layout, own, strict=True))


def _over_experts(
    piece: Piece, inputs: int, pairs: Mapping[str, Pair], settings: Mapping[str, Settings]
) -> tuple[Tensor, Tensor, Settings]:
    first = next(name for name in piece.names if name in pairs)
    own = settings[first]
    for name in piece.names:
        if settings.get(name) != own:
            raise InvalidValue(
                f"The adapter treats {name!r} otherwise than {first!r}, and a GroupedLinear has "
                "one rank and alpha for all its experts. Load it into the unfused model."
            )
        found, needed = (
            [list(each.shape) for each in pairs[name]],
            [[own.r, inputs], [len(piece.rows), own.r]],
        )
        if found != needed:
            raise InvalidValue(
                f"The adapter has an A and a B of {found} for {name!r}, and its config and "
                f"`unfused` need {needed}. Check the stated rows, and the base model."
            )
    a, b = (torch.stack([pairs[name][at] for name in piece.names]).double() for at in (0, 1))
    return a, b, own


def _require_valid(layouts: Layouts, sites: Mapping[str, Site]) -> None:
    if not isinstance(layouts, Mapping):
        raise InvalidType(f"`unfused` maps the model's names to others; got {layouts!r}.")
    known = by_ending(sites if layouts else ())
    for key, layout in layouts.items():
        sizes = layout.values() if isinstance(layout, Mapping) else ()
        if not (
            isinstance(layout, Sequence | Mapping)
            and layout
            and all(isinstance(each, str) for each in (key, *layout))
            and all(isinstance(each, int) and each > 0 for each in sizes)
        ):
            raise InvalidType(
                f"`unfused` gives {key!r} {layout!r}. Give a name, a list of names, or a dict "
                "from names to numbers of rows."
            )
        if not isinstance(layout, str) and len(set(layout)) < len(layout):
            raise InvalidValue(f"`unfused` names a layer twice for {key!r}. Name each once.")
        if key not in known:
            raise InvalidValue(
                f"`unfused` names {key!r}, which the model lacks.{did_you_mean(key, sites)}"
            )
