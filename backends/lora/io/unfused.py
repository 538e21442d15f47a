"""The `unfused` argument: maps our fused layers to another model's separate layers, and back.

A layout is a new name, a list of the layers that a weight's rows stand for, or a dict that also
gives their numbers of rows. Splitting copies lora_a and slices lora_b; fusing concatenates ranks.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from compat._backends.lora.adapter import Settings
from compat._backends.lora.io.shards import Stage
from compat._backends.lora.io.storage import Pair
from compat._backends.lora.sites import PLAIN_KEY, Site, parts_of
from compat._backends.lora.targets import by_ending, endings_of
from compat._backends.lora.tensor_parallel import full_shape
from compat._utils.errors import InvalidType, InvalidValue, did_you_mean

Layout = str | Sequence[str] | Mapping[str, int]
Layouts = Mapping[str, Layout]
_EXPERT = "{}"


class _Piece(NamedTuple):
    """One of the separate layers that a fused weight stands for."""

    names: tuple[str, ...]  # one for each expert, if the weight has experts
    rows: Tensor  # its row indices in the fused weight


class Unfused:
    def __init__(self, layouts: Layouts, stage: Stage) -> None:
        _require_valid(layouts, stage.all_names)
        self._layouts, self._stage, self._sites = layouts, stage, stage.sites
        self._renames = {key: new for key, new in layouts.items() if isinstance(new, str)}

    @property
    def has_single_experts(self) -> bool:
        layouts = ([names] if isinstance(names, str) else names for names in self._layouts.values())
        return any(_EXPERT in name for names in layouts for name in names)

    def renamed(self, name: str) -> str:
        """The other model's name: from the left, each longest renamed dotted path is replaced."""
        parts, result = name.split(".") if name else [], []
        while parts:
            prefixes = (".".join(parts[:length]) for length in range(len(parts), 0, -1))
            prefix = next((prefix for prefix in prefixes if prefix in self._renames), parts[0])
            result.append(self._renames.get(prefix, prefix))
            del parts[: prefix.count(".") + 1]
        return ".".join(result)

    def stacked(self) -> dict[str, str]:
        """Our name for each of the other model's weights that hold all experts."""
        return {self.renamed(name): name for name in self._sites if self._is_stacked(name)}

    def is_mapped(self, name: str) -> bool:
        """Whether the site stands for one or more linear layers of the other model."""
        site = self._sites[name]
        if site.kind is None or self._is_stacked(name) or (parts_of(site.module) and not site.part):
            return False
        return site.key == PLAIN_KEY or site.kind == "experts" or self._key_for(name) is not None

    def layers(self, name: str) -> list[str]:
        return [layer for piece in self._pieces(name) for layer in piece.names]

    def sites(self) -> dict[str, Site]:
        """The other model's sites. Only their names and kinds are meaningful."""
        theirs: dict[str, Site] = {}
        for name, site in self._sites.items():
            if self.is_mapped(name):
                theirs |= dict.fromkeys(self.layers(name), Site(site.module))
            else:
                theirs.setdefault(self.renamed(name), site)
        return theirs

    def split(self, name: str, pair: Pair) -> dict[str, Pair]:
        """Give each separate layer the same lora_a, and its own rows of lora_b."""
        pair = pair.oriented(self._sites[name].is_transposed)
        lora_a, lora_b = (matrix if matrix.ndim == 3 else matrix[None] for matrix in pair)
        return {
            layer: Pair(lora_a[expert], lora_b[expert, piece.rows])
            for piece in self._pieces(name)
            for expert, layer in enumerate(piece.names)
        }

    def fuse(
        self, name: str, pairs: Mapping[str, Pair], settings: Mapping[str, Settings]
    ) -> tuple[Pair, Settings]:
        """One adapter with the separate layers' updates. Where lora_a differs, ranks add up."""
        *experts, n, k = full_shape(self._sites[name])
        pieces = [piece for piece in self._pieces(name) if not pairs.keys().isdisjoint(piece.names)]
        stacks = [_stack_experts(piece, k, pairs, settings) for piece in pieces]
        usual = max((own for _, own in stacks), key=lambda own: abs(own.scaling))
        blocks: list[Pair] = []  # one for each distinct lora_a, with all N rows of lora_b
        for piece, ((lora_a, lora_b), own) in zip(pieces, stacks, strict=True):
            block = next((block for block in blocks if torch.equal(block.lora_a, lora_a)), None)
            if block is None:
                blocks.append(block := Pair(lora_a, lora_b.new_zeros(len(lora_b), n, own.r)))
            rescale = own.scaling / usual.scaling if usual.scaling else 1
            block.lora_b[:, piece.rows] = lora_b * rescale
        lora_a = torch.cat([block.lora_a for block in blocks], 1)
        lora_b = torch.cat([block.lora_b for block in blocks], 2)
        r = lora_a.shape[1]
        alpha = usual.alpha * (math.sqrt(r / usual.r) if usual.rslora else r / usual.r)
        pair = Pair(lora_a, lora_b) if experts else Pair(lora_a[0], lora_b[0])
        return pair.oriented(self._sites[name].is_transposed), replace(usual, r=r, alpha=alpha)

    def _pieces(self, name: str) -> list[_Piece]:
        if not self.is_mapped(name):
            raise InvalidValue(
                f"`unfused` has no entry for {name!r}, in a {self._sites[name].kind}. "
                "Name the layers that its rows stand for."
            )
        *experts, n, _ = full_shape(self._sites[name])
        key = self._key_for(name) or ""
        layout = self._layouts.get(key, "")
        if isinstance(layout, str):
            layers = {self.renamed(name): n}
        else:
            prefix = name.removesuffix(key)
            prefix = prefix and f"{self.renamed(prefix[:-1])}."
            layers = {prefix + layer: size for layer, size in self._sizes(name, layout).items()}
        sizes = list(layers.values())
        if n % sum(sizes):
            raise InvalidValue(
                f"`unfused` gives {name!r} segments of {sizes} rows, which do not fill its {n}. "
                "Give each layer's rows, or its rows in one group of heads."
            )
        if any((_EXPERT in layer) != bool(experts) for layer in layers):
            raise InvalidValue(
                f"In `unfused`, several names for experts hold {_EXPERT} for the expert's "
                f"number, and no others do. {name!r} has {list(layers)}."
            )
        self._require_agreement(name, sizes)
        indices = torch.arange(n, device="cpu").view(-1, sum(sizes)).split(sizes, 1)
        numbers = [str(number) for number in range(math.prod(experts))]
        return [
            _Piece(tuple(layer.replace(_EXPERT, number) for number in numbers), rows.flatten())
            for layer, rows in zip(layers, indices, strict=True)
        ]

    def _key_for(self, name: str) -> str | None:
        return next((ending for ending in endings_of(name) if ending in self._layouts), None)

    def _is_stacked(self, name: str) -> bool:
        site, layout = self._sites[name], self._layouts.get(self._key_for(name) or "")
        if site.kind == "te.GroupedLinear":
            return isinstance(layout, str) and _EXPERT not in layout
        is_split = isinstance(layout, Sequence | Mapping) and not isinstance(layout, str)
        is_experts = site.kind == "experts" and bool(site.part)
        return is_experts and not is_split and _EXPERT not in self.renamed(name)

    def _sizes(self, name: str, layout: Sequence[str] | Mapping[str, int]) -> Mapping[str, int]:
        if isinstance(layout, Mapping):
            return layout
        if len(layout) != len(known := self._known_sizes(name)):
            raise InvalidValue(
                f"`unfused` names {len(layout)} layers for {name!r}, whose module reports "
                f"{len(known)}. State their rows, as in {{{layout[0]!r}: ROWS, ...}}."
            )
        return dict(zip(layout, known, strict=True))

    def _known_sizes(self, name: str) -> list[int]:
        """The sizes of the segments that the module reports, over all ranks."""
        site, segments = self._sites[name], self._stage.segments_of(name)
        ranks = 1 if segments.interleaved else full_shape(site)[-2] // site.shape[-2]
        return [size * ranks for size in segments.sizes]

    def _require_agreement(self, name: str, sizes: list[int]) -> None:
        site, known = self._sites[name], self._known_sizes(name)
        if sizes == known or (site.kind == "experts" and len(sizes) == 1):
            return
        if self._stage.segments_of(name).interleaved and sum(known) < full_shape(site)[-2]:
            raise InvalidValue(
                f"`unfused` gives {name!r} segments of {sizes} rows, and its module "
                f"interleaves segments of {known}. Give a list of {len(known)} names."
            )
        if len(sizes) > 1 and len(known) == 1 and site.shape[-2] % sum(sizes):
            raise InvalidValue(
                f"`unfused` gives {name!r} segments of {sizes} rows, and each of its ranks holds "
                f"{site.shape[-2]}. State the segments as one rank holds them."
            )


def _stack_experts(
    piece: _Piece, k: int, pairs: Mapping[str, Pair], settings: Mapping[str, Settings]
) -> tuple[Pair, Settings]:
    """A piece's lora_a [E, R, K] and lora_b [E, rows, R]. Without experts, E is 1."""
    first = next(name for name in piece.names if name in pairs)
    own = settings[first]
    needed = [[own.r, k], [len(piece.rows), own.r]]
    for name in piece.names:
        if settings.get(name) != own:
            raise InvalidValue(
                f"The adapter treats {name!r} differently from {first!r}, and stacked experts have "
                "one rank and alpha for all. Load it into the unfused model."
            )
        if (found := [list(matrix.shape) for matrix in pairs[name]]) != needed:
            raise InvalidValue(
                f"The adapter has an A and a B of {found} for {name!r}, and its config and "
                f"`unfused` need {needed}. Check the stated rows, and the base model."
            )
    lora_a = torch.stack([pairs[name].lora_a for name in piece.names])
    lora_b = torch.stack([pairs[name].lora_b for name in piece.names])
    dtype = torch.promote_types(lora_b.dtype, torch.float32)  # a rescaled B needs more bits
    return Pair(lora_a.to(dtype), lora_b.to(dtype)), own


def _require_valid(layouts: Layouts, sites: Sequence[str]) -> None:
    if not isinstance(layouts, Mapping):
        raise InvalidType(f"`unfused` maps the model's names to others; got {layouts!r}.")
    known = by_ending(sites if layouts else ())
    for key, layout in layouts.items():
        sizes = layout.values() if isinstance(layout, Mapping) else ()
        if not (
            isinstance(layout, Sequence | Mapping)
            and layout
            and all(isinstance(name, str) for name in (key, *layout))
            and all(isinstance(size, int) and size > 0 for size in sizes)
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
