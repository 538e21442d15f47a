"""`python -m tools.support_tables` rewrites the manual's tables from the registry's data.

Each table stands between `<!-- generated: NAME -->` and `<!-- end -->`. A set of releases is a
bit mask over the catalog's versions.
"""

import inspect
import re
from itertools import product
from pathlib import Path

from packaging.specifiers import SpecifierSet

from compat._environment.report import Gpu
from compat._registry.capabilities import gpu_obstacles
from compat._registry.capability_table import CAPABILITIES
from compat._registry.catalogue.queries import TITLES, load
from compat._registry.catalogue.records import indices
from compat._registry.faults import FAULTS
from compat._registry.names import meaning_of, path_for
from compat._registry.precision import SIZE_RULES
from compat._registry.signatures import ADAPTED

DOCS = Path(__file__).parents[1] / "docs"
_BLOCK = re.compile(r"(<!-- generated: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
_GPUS = [Gpu("", arch, "cuda") for arch in ("sm_80", "sm_89", "sm_90", "sm_100", "sm_120")] + [
    Gpu("", arch, "rocm") for arch in ("gfx90a", "gfx942", "gfx950")
]


def releases():
    yield "Package", "Releases", "From", "To"
    for package, title in TITLES.items():
        versions = load(package).releases.versions
        yield title, len(versions), versions[0], versions[-1]


def capabilities():
    yield "Capability", "Means", "NVIDIA's TE", "GPUs"
    for name, row in CAPABILITIES.items():
        mask = -1
        for need in row.needs:
            mask &= _releases_with(*need)
        for fault in FAULTS:
            if fault.capability == name and fault.is_total and not fault.archs:
                mask &= ~load("transformer_engine").releases.matching(SpecifierSet(fault.te))
        runs_on = [gpu.arch for gpu in _GPUS if not gpu_obstacles(row, gpu)]
        gpus = "all" if len(runs_on) == len(_GPUS) else ", ".join(runs_on)
        yield f"`{name}`", row.summary, _describe("transformer_engine", mask) or "never", gpus


def faults():
    yield "Capability", "Fault", "TE", "cuBLAS", "GPUs", "Answer", "Source"
    for fault in FAULTS:
        gpus = ", ".join(f"`{arch}*`" for arch in fault.archs)
        answer = "no" if fault.is_total else "yes, with a caveat"
        ranges = (f"`{versions}`" if versions else "all" for versions in (fault.te, fault.cublas))
        yield f"`{fault.capability}`", fault.summary, *ranges, gpus or "all", answer, fault.source


def alignments():
    yield "Recipe", "TE's class", "Multiple"
    for name, rule in SIZE_RULES.items():
        exceptions = "".join(f"; {multiple} on {arch}" for arch, multiple in rule.exceptions)
        yield f"`{name}`", f"`{rule.recipe_class}`", f"{rule.multiple}{exceptions}"


def adapted():
    yield "Signature", "Releases", "Arguments that only some honor"
    for name in sorted(ADAPTED, key=lambda name: (ADAPTED[name].route.package, name)):
        function, route, defaults = ADAPTED[name]
        package = route.package
        mask = _releases_with_any(route.names, [""])
        limited = []
        for keyword in defaults:
            spellings = {keyword, route.former_keywords.get(keyword, keyword)}
            accepting = _releases_with_any(route.names, spellings)
            if keyword in route.honored:
                accepting = mask & load(package).releases.matching(
                    SpecifierSet(route.honored[keyword])
                )
            if accepting != mask:
                limited.append(f"`{keyword}` {_describe(package, accepting)}")
        parameters = inspect.signature(function).parameters.values()
        signature = inspect.Signature([p.replace(annotation=p.empty) for p in parameters])
        yield f"`{name}{signature}`", _describe(package, mask), "; ".join(limited)


def _releases_with_any(names, keywords):
    mask = 0
    for name, keyword in product(names, keywords):
        mask |= _releases_with(name, keyword)
    return mask


def _releases_with(name, keyword):
    """The releases that have the name, and in which it takes the keyword unless that is empty."""
    meaning = meaning_of(path_for(name))
    if not keyword:
        return meaning.releases
    return sum(
        1 << release
        for release in indices(meaning.releases)
        if (parameters := meaning.catalogue.parameters(meaning.definition(release), release))
        and keyword in parameters.keywords
    )


def _describe(package, mask):
    known = load(package).releases
    if mask == known.all:
        return "all"
    is_open_ended = mask and mask >> (first := next(indices(mask))) == known.all >> first
    return f"from {known.versions[first]}" if is_open_ended else known.spell(mask)


TABLES = {rows.__name__: rows for rows in (releases, capabilities, faults, alignments, adapted)}


def with_tables(page: str) -> str:
    def table(block):
        head, *rows = TABLES[block[2]]()
        lines = (f"| {' | '.join(map(str, row))} |\n" for row in (head, ["---"] * len(head), *rows))
        return f"{block[1]}{''.join(lines)}{block[3]}"

    return _BLOCK.sub(table, page)


if __name__ == "__main__":
    for file in DOCS.glob("*.md"):
        file.write_text(with_tables(file.read_text("utf-8")), "utf-8")
