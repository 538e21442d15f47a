"""A definition's parameters as the catalogue spells them, and whether two are alike.

The tokens are `name`, `name=` if it has a default, `/`, `*`, `*args` and `**kwargs`. `old>new` is
a deprecated keyword that stands for another. A leading `+` stands for the bases' dataclass fields,
and `~` for pydantic's way of dropping unknown keywords in silence.
"""

import inspect
from collections.abc import Iterable, Sequence
from typing import NamedTuple


class Parameters(NamedTuple):
    positional: tuple[str, ...]
    keywords: frozenset[str]
    required: tuple[str, ...]
    former: dict[str, str]  # each deprecated keyword's successor
    more_positional: bool
    more_keywords: bool
    drops_keywords: bool

    @classmethod
    def read(cls, tokens: Sequence[str]) -> "Parameters":
        star = next((at for at, token in enumerate(tokens) if token[0] == "*"), len(tokens))
        slash = tokens.index("/") if "/" in tokens else 0
        former = dict(token.split(">") for token in tokens if ">" in token)
        return cls(
            positional=tuple(_names(tokens[:star])),
            keywords=frozenset(_names(tokens[slash:])).union(former),
            required=tuple(token for token in tokens if token.isidentifier()),
            former=former,
            more_positional=any(token[0] == "*" and token[1:].isidentifier() for token in tokens),
            more_keywords=any(token.startswith("**") for token in tokens),
            drops_keywords="~" in tokens,
        )

    def is_called_like(self, other: "Parameters") -> bool:
        """Whether a call means the same to both, as long as it passes only what both take."""
        shared = min(len(self.positional), len(other.positional))
        return self.positional[:shared] == other.positional[:shared] and all(
            name in second.keywords or name in second.positional
            for first, second in ((self, other), (other, self))
            for name in first.required
        )


class Shape(NamedTuple):
    """Enough of a definition to recognize it after a move."""

    kind: str
    parts: frozenset[str]  # a function's parameters, or what a class or module defines


def spell(parameters: Iterable[tuple[str, str, bool]]) -> tuple[str, ...]:
    """Tokens from each parameter's name, kind (as `inspect` describes it) and whether optional."""
    tokens: list[str] = []
    previous = ""
    for name, kind, is_optional in parameters:
        if previous == "positional-only" != kind:
            tokens.append("/")
        if kind == "keyword-only" and previous not in (kind, "variadic positional"):
            tokens.append("*")
        stars = {"variadic positional": "*", "variadic keyword": "**"}.get(kind, "")
        tokens.append(stars + name + "=" * (is_optional and not stars))
        previous = kind
    return (*tokens, "/") if previous == "positional-only" else tuple(tokens)


def of_signature(signature: inspect.Signature) -> Parameters:
    described = (
        (parameter.name, parameter.kind.description, parameter.default is not parameter.empty)
        for parameter in signature.parameters.values()
    )
    return Parameters.read(spell(described))


def shape_of(kind: str, parts: Iterable[str]) -> Shape:
    return Shape(kind, frozenset(part for part in parts if not part.startswith("_")))


def likeness(first: Shape, second: Shape) -> float:
    """From 0 to 1: the share of parts that the two have in common."""
    if first.kind != second.kind:
        return 0
    if first.parts == second.parts:
        return 1
    return 2 * len(first.parts & second.parts) / (len(first.parts) + len(second.parts))


def is_same_object(first: Shape, second: Shape, *, name_is_unique: bool) -> bool:
    """Whether two namesakes are one object. A unique name needs less likeness."""
    if name_is_unique:
        return likeness(first, second) >= 0.4
    return likeness(first, second) >= 0.8 and len(first.parts & second.parts) >= 3


def _names(tokens: Iterable[str]) -> list[str]:
    return [name for token in tokens if (name := token.rstrip("=")).isidentifier()]
