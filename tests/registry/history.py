"""An account of upstream's history that owes nothing to the catalogue: the wheels' own text.

Two definitions are surely one object if the first vanishes as the second appears, with the same
name and nearly the same words. They are surely not if they ever exist side by side, or share
few words. Between the two, `resolve` may decide either way.
"""

import ast
import re
import zipfile
from collections import defaultdict
from itertools import pairwise

from packaging.utils import parse_wheel_filename

OUT_OF_SCOPE = re.compile(r"\.(jax|models\.(?!auto\b)\w+|dummy_\w+|__main__)(\.|$)")
MACHINERY = re.compile(r"__\w+__|_import_structure")


def read(wheel, package):
    """The words of each top-level definition, by module and name; and the names imported."""
    found, imported = {}, set()
    with zipfile.ZipFile(wheel) as archive:
        for file in archive.namelist():
            module = file.removesuffix(".py").removesuffix("/__init__").replace("/", ".")
            is_source = file.endswith(".py") and file.startswith(f"{package}/")
            if is_source and not OUT_OF_SCOPE.search(module):
                text = archive.read(file).decode()
                lines = text.split("\n")
                for node in ast.parse(text).body:
                    words = re.findall(r"\w+", " ".join(lines[node.lineno - 1 : node.end_lineno]))
                    names = (name for name in _names(node) if not MACHINERY.fullmatch(name))
                    found |= {(module, name): set(words) for name in names}
                    if isinstance(node, ast.ImportFrom):
                        imported |= {(module, alias.name) for alias in node.names}
    return found, imported


def _names(node):
    if isinstance(node, ast.ClassDef | ast.FunctionDef):
        return [node.name]
    if not isinstance(node, ast.Assign | ast.AnnAssign) or node.value is None:
        return []
    targets = node.targets if isinstance(node, ast.Assign) else [node.target]
    return [target.id for target in targets if isinstance(target, ast.Name)]


def similarity(first, second):
    return len(first & second) / len(first | second)


class History:
    def __init__(self, folder, package):
        wheels = {parse_wheel_filename(w.name)[1]: w for w in folder.glob(f"{package}-*.whl")}
        self.releases, self._imported = {}, set()
        for version in sorted(wheels):
            self.releases[version], imported = read(wheels[version], package)
            self._imported |= imported
        self.homes = defaultdict(set)
        for definitions in self.releases.values():
            for module, name in definitions:
                self.homes[name].add(module)
        self._same = {}
        for before, after in pairwise(self.releases.values()):
            self._link(before, after)

    def _link(self, before, after):
        for old in before.keys() - after.keys():
            name = old[1]
            new = [(m, name) for m in self.homes[name] if (m, name) in after.keys() - before.keys()]
            scores = {home: similarity(before[old], after[home]) for home in new}
            is_alone = sum((module, name) in before for module in self.homes[name]) == 1
            for home, score in scores.items():
                if score >= 0.6 and len(new) == 1 and is_alone:
                    _join(self._same, old, home)

    def same(self, definition):
        """Where else it surely is."""
        return self._same.get(definition, {definition})

    def are_unrelated(self, first, second):
        # Where one comes to be imported in its own place, upstream has called them the same.
        if second in self.same(first) or not self._imported.isdisjoint({first, second}):
            return False
        if any(first in defined and second in defined for defined in self.releases.values()):
            return True
        pairs = (
            (one[a], other[b])
            for a in self.same(first)
            for b in self.same(second)
            for one in self.releases.values()
            if a in one
            for other in self.releases.values()
            if b in other
        )
        shares = (len(one & other) / min(len(one), len(other)) for one, other in pairs)
        return max(shares, default=1) < 0.3

    def are_spelled_with_each_other(self, name, other):
        """As the two names of an alias are."""
        return any(
            word in definitions.get((module, defined), ())
            for defined, word in ((name, other), (other, name))
            for module in self.homes.get(defined, ())
            for definitions in self.releases.values()
        )


def _join(groups, first, second):
    joined = groups.get(first, {first}) | groups.get(second, {second})
    groups.update(dict.fromkeys(joined, joined))
