"""Rewrites the tables in the docs that the registry's data decides, between their markers."""

import re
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
        held = -1
        for need in row.needs:
            held &= _releases_with(*need)
        for fault in (each for each in FAULTS if each.capability == name):
            if fault.is_total and not fault.archs:
                held &= ~load("transformer_engine").releases.matching(SpecifierSet(fault.te))
        runs_on = [gpu.arch for gpu in _GPUS if not gpu_obstacles(row, gpu)]
        gpus = "all" if len(runs_on) == len(_GPUS) else ", ".join(runs_on)
        yield f"`{name}`", row.summary, _spell("transformer_engine", held) or "never", gpus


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
    yield "Signature", "Releases", "Arguments that only some honour"
    for name, (_, route, defaults) in ADAPTED.items():
        package = path_for(route.names[0]).partition(".")[0]
        held = _any(_releases_with(each, "") for each in route.names)
        limited = []
        for keyword in defaults:
            spellings = {keyword, route.former_keywords.get(keyword, keyword)}
            taking = _any(_releases_with(each, word) for each in route.names for word in spellings)
            limited += [f"`{keyword}` {_spell(package, taking)}"] if taking != held else []
        signature = ", ".join(
            keyword if isinstance(value, type) else f"{keyword}={value!r}"
            for keyword, value in defaults.items()
        )
        yield f"`{name}({signature})`", _spell(package, held), "; ".join(limited)


def _any(sets):
    return sum({1 << release for each in sets for release in indices(each)})


def _releases_with(name, keyword):
    meaning = meaning_of(path_for(name))
    if not keyword:
        return meaning.releases
    parameters = meaning.catalogue.parameters
    taking = (parameters(meaning.definition(each), each) for each in indices(meaning.releases))
    pairs = zip(indices(meaning.releases), taking, strict=True)
    return sum(1 << release for release, each in pairs if keyword in each.keywords)


def _spell(package, held):
    known = load(package).releases
    if held == known.all:
        return "all"
    is_open_ended = held and held >> (first := next(indices(held))) == known.all >> first
    return f"from {known.versions[first]}" if is_open_ended else known.spell(held)


TABLES = {each.__name__: each for each in (releases, capabilities, faults, alignments, adapted)}


def with_tables(page: str) -> str:
    def table(block):
        head, *rows = TABLES[block[2]]()
        lines = (f"| {' | '.join(map(str, row))} |\n" for row in (head, ["---"] * len(head), *rows))
        return f"{block[1]}{''.join(lines)}{block[3]}"

    return _BLOCK.sub(table, page)


if __name__ == "__main__":
    for file in DOCS.glob("*.md"):
        file.write_text(with_tables(file.read_text("utf-8")), "utf-8")
