"""Reads a statement as imports from upstream, and writes each as a call of `resolve`."""

import ast
from typing import NamedTuple

from compat._check import upstream
from compat._check.fixes.context import Context
from compat._check.fixes.edits import Fix, KeepImport, Part, Write
from compat._check.values import Upstream
from compat._environment.te_install import TE_PACKAGE
from compat._registry.catalogue.queries import UNKNOWN
from compat._registry.catalogue.records import OFFERS_COMPILED, indices
from compat._registry.names import TE_PACKAGES, Meaning, meaning_of

_LINE_LENGTH = 100


class Import(NamedTuple):
    name: str  # that it binds. Empty for `import a.b`, which binds `a` by a second Import
    path: str
    package: str
    line: int
    works_on: int  # the releases on which it does as it is written
    resolves_on: int
    identity: object  # equal for the paths of one object
    may_be_none: bool = False
    lacks_name_on: int = 0  # the releases that have its module without the name


def read_imports(context: Context, node: ast.stmt) -> list[Import]:
    """Empty unless the statement only imports from the cataloged parts of the checked packages."""
    found: list[Import | None] = []
    match node:
        case ast.Import(aliases):
            for alias in aliases:
                top, dot, _ = alias.name.partition(".")
                if dot and not alias.asname:
                    found.append(_read(context, node, top, top))
                found.append(_read(context, node, alias.asname or top * (not dot), alias.name))
        case ast.ImportFrom(str(module), aliases, 0) if aliases[0].name != "*":
            found += (_read(context, node, a.asname or a.name, module, a.name) for a in aliases)
        case ast.Assign([ast.Name(name)], ast.Call(callee, [ast.Constant(str(path))], [])):
            if ast.unparse(callee) == "compat.resolve":
                item = _read(context, node, name, path)
                found.append(item and item._replace(works_on=item.resolves_on))
    imports = list(filter(None, found))
    return imports if len(imports) == len(found) else []


def _read(
    context: Context, node: ast.stmt, name: str, module: str, member: str = ""
) -> Import | None:
    top, path = module.partition(".")[0], f"{module}.{member}".removesuffix(".")
    package = TE_PACKAGE if top in TE_PACKAGES else top
    if package not in context.releases or upstream.unlisted_prefix(path):
        return None
    if top != package:  # TE's compiled extension, which the catalog does not list
        return Import(name, path, package, node.lineno, -1, -1, path)
    works_on = lacks_name_on = 0
    for key, releases in upstream.module(module).items():
        if key and key != UNKNOWN and member:
            lacks_name_on |= releases & upstream.attribute(Upstream(key, module), member).get(
                None, 0
            )
        works_on |= releases & ~lacks_name_on if key else 0
    item = Import(name, path, package, node.lineno, works_on, works_on, path, False, lacks_name_on)
    if (meaning := meaning_of(path)) is None:
        return item
    resolves_on = works_on | meaning.releases
    if not name and context.releases[package] & resolves_on & ~works_on:
        return None  # `resolve` would find the moved module of `import a.b`, and `a.b` would not
    identity = (meaning.lineage, meaning.attributes)
    may_be_none = module != OFFERS_COMPILED and _may_be_none(meaning, package)
    return item._replace(resolves_on=resolves_on, identity=identity, may_be_none=may_be_none)


def _may_be_none(meaning: Meaning, package: str) -> bool:
    """True of a variable, and of a name from another package, which may be a placeholder."""
    kind = meaning.catalogue.kind
    kinds = {kind(str(meaning.definition(at)), at) for at in indices(meaning.releases)}
    # Megatron sets many of its classes and functions to None if an optional package is absent.
    never_none = {"module"} if package == "megatron" else {"module", "class", "def"}
    return not (kinds and kinds <= never_none)


def write_resolves(imports: list[Import], column: int, default: str = "") -> list[Write]:
    """An assignment for each name. The first of a statement gets that statement's comments."""
    parts: list[Write] = []
    lines: set[int] = set()
    for item in imports:
        if item.name:
            arguments = f'"{item.path}"' + (f", {default}" if default else "")
            code = wrap(f"{item.name} = compat.resolve(", [arguments], ")", column)
            parts.append(Write(code, None if item.line in lines else item.line))
            lines.add(item.line)
    return parts


def wrap(start: str, pieces: list[str], end: str, column: int) -> str:
    """One line if it fits, and otherwise the pieces on lines of their own, in parentheses."""
    inner = " ".join(pieces)
    if column + len(start + inner + end) <= _LINE_LENGTH:
        return start + inner + end
    lines = [inner] if column + 4 + len(inner) <= _LINE_LENGTH else pieces
    opening, closing = (start, end) if start.endswith("(") else (f"{start}(", f"){end}")
    return "\n    ".join((opening, *lines)) + f"\n{closing}"


def fix_moved_import(context: Context, node: ast.Import | ast.ImportFrom) -> Fix | None:
    """For the names that fail, unguarded, only on releases which have them elsewhere."""
    imports = read_imports(context, node)
    if len(imports) != len(node.names) or not context.source.has_own_lines(node):
        return None
    moved, kept = [], []
    for position, (alias, item) in enumerate(zip(node.names, imports, strict=True)):
        failing = context.source.failing.get((alias.lineno, alias.col_offset), 0)
        if failing and not failing & ~item.resolves_on:
            moved.append(item)
        else:
            kept.append(position)
    if not moved:
        return None
    writes = write_resolves(moved, node.col_offset)
    parts: list[Part] = [*writes]
    if kept:  # the import keeps its comments
        parts = [KeepImport(node.lineno, kept), *(Write(part.code) for part in writes)]
    return Fix("import", node, parts, moved[0].package, moved[0].path)
