"""Reads a wheel into a snapshot: what each key is in that release."""

import functools
import re
import sys
import zipfile
from collections import Counter, defaultdict
from itertools import accumulate
from pathlib import Path

from compat._registry.catalogue.queries import UNKNOWN
from compat._registry.catalogue.records import (
    DEFINITIONS,
    Fact,
    is_left_out,
    lists_member,
    model_of,
)
from tools.catalogue.modules import Module, read_module

_NEUTRAL_BASES = {"object", "abc.ABC", "enum.Enum", "typing.Generic", "typing.Protocol"}
_HOOKS = ("__init__", "__new__", "__call__", "__init_subclass__")
_COMPILED = re.compile(r"cpython-[\w-]+\.so")
_IMAGE_PROCESSING = re.compile(r"transformers\.models\.(?!auto)\w+\.image_processing_(?!pil_)\w+")
_UNREAD = Module({}, [], None, [], {}, lazy_folder="")


def read_wheel(path: Path, package: str) -> dict[str, Fact]:
    modules = {}
    with zipfile.ZipFile(path) as wheel:
        for file in wheel.namelist():
            stem, _, suffix = file.partition(".")
            parts = stem.split("/")
            if not (parts[0] == package and (suffix == "py" or _COMPILED.fullmatch(suffix))):
                continue
            is_package = parts[-1] == "__init__"
            name = ".".join(parts[:-1] if is_package else parts)
            if not all(map(str.isidentifier, parts)) or parts[-1] == "__main__":
                continue
            if suffix == "py" and not is_left_out(name):
                modules[name] = read_module(name, is_package, wheel.read(file))
            elif package == "megatron" and is_left_out(name):  # other distributions add to these
                continue
            elif not is_left_out(name.rpartition(".")[0]):
                modules[name] = _UNREAD
    for name in list(modules):  # folders with no `__init__.py` import too
        while name := name.rpartition(".")[0]:
            modules.setdefault(name, _UNREAD._replace(lazy_folder=None))
    facts = _Linker(package, modules).snapshot()
    return {sys.intern(key): _shared(fact) for key, fact in facts.items()}


@functools.cache
def _shared(fact):
    """One object for equal facts, of which transformers' releases have millions."""
    return fact


def _without_obvious_targets(facts):
    """Most imports are of the only definition with their name, and need not change if it moves.

    Within a model, the model's definitions count too.
    """
    definitions = (key for key, fact in facts.items() if fact.kind in DEFINITIONS)
    defined = Counter((model_of(key), key.partition(":")[2]) for key in definitions)

    def is_obvious(key, fact):
        name = key.partition(":")[2].rpartition(".")[2]
        if not (fact.kind == "from" and name and fact.tokens[0].endswith(f":{name}")):
            return False
        near = {None, model_of(key)}
        is_near = fact.tokens[0] in facts and model_of(fact.tokens[0]) in near
        return is_near and sum(defined[model, name] for model in near) == 1

    return {key: Fact("from") if is_obvious(key, fact) else fact for key, fact in facts.items()}


class _Linker:
    """Follows each import to the definition that it reaches."""

    def __init__(self, package, modules):
        self.package, self.modules = package, modules
        self.open = {name for name, module in modules.items() if module.lazy_folder is not None}
        self.open |= {"megatron"}  # a namespace package
        self.legacy = {
            f"{name}.{old}": f"{name}.{new}"
            for name, module in modules.items()
            for old, new in module.legacy.items()
        }
        # With this one, transformers also began to serve its models' former fast image processors.
        if "transformers.image_processing_utils_fast" in self.legacy:
            served = filter(_IMAGE_PROCESSING.fullmatch, modules)
            self.legacy |= {f"{new}_fast": new for new in served if f"{new}_fast" not in modules}
        self.under = defaultdict(list)
        for name in modules:
            for folder in accumulate(name.split(".")[:-1], "{}.{}".format):
                self.under[folder].append(name)
        self.scopes = {}

    def snapshot(self):
        facts = {f"{old}:": Fact("from", (f"{new}:",)) for old, new in self.legacy.items()}
        for module in self.modules:
            for name, fact in self._scope(module).items():
                *classes, own = name.split(".")
                is_listed = not classes or own in _HOOKS or lists_member(self.package, own)
                if is_listed and (not classes or f"{module}:{'.'.join(classes)}" in facts):
                    linked = self._link(f"{module}:{name}", fact)
                    facts |= {f"{module}:{name}": linked} if linked else {}
            # A model's lazy package has no more than its modules' `__all__` lists.
            is_open = module in self.open and not (model_of(module) and self.under[module])
            facts[f"{module}:"] = Fact(
                "module", ("open",) * is_open + self.modules[module].optional
            )
        return _without_obvious_targets(facts)

    def _scope(self, name):
        if name not in self.scopes:
            module = self.modules[name]
            scope = self.scopes[name] = dict(module.facts)
            for source, exported in self._bulk_imports(name, module):
                scope.setdefault(exported, Fact("from", (f"{source}.{exported}",)))
        return self.scopes[name]

    def _bulk_imports(self, name, module):
        if module.replacement in self.modules:
            members = filter(str.isidentifier, list(self._scope(module.replacement)))
            yield from ((module.replacement, member) for member in members)
        elif module.replacement:
            self.open.add(name)
        for source in module.stars:
            if source not in self.modules:
                self.open.add(name)
                continue
            public = (
                member
                for member in self._scope(source)
                if member.isidentifier() and member[0] != "_"
            )
            yield from ((source, export) for export in self.modules[source].exports or list(public))
        if module.lazy_folder is not None:
            folder = f"{name}.{module.lazy_folder}".rstrip(".")
            for source in self.under[folder]:
                if name == "transformers.models" and model_of(source):  # it stays open for those
                    continue
                yield from ((source, export) for export in self.modules[source].exports or ())
        for served in module.served:
            for folder in (name, name.rpartition(".")[0]):
                homes = [
                    inner
                    for inner in self.under[folder]
                    if model_of(inner) == model_of(name) and self._defines(inner, served)
                ]
                if len(homes) == 1:
                    yield homes[0], served

    def _defines(self, module, name):
        return self.modules[module].facts.get(name, Fact("from")).kind != "from"

    def _link(self, key, fact):
        if fact.kind == "class":
            bases = (base for base in fact.tokens if base not in _NEUTRAL_BASES)
            found = (self._target(key, base) or UNKNOWN for base in bases)
            return Fact("class", tuple(base if base != key else UNKNOWN for base in found))
        if fact.kind not in ("from", "copy"):
            return fact
        target = self._target(key, fact.tokens[0])
        if fact.kind == "copy" and not (self._is_class_or_function(target) and target != key):
            return Fact("value")
        if target is None or target == f"{key.replace(':', '.')}:":  # dangling, or a submodule
            return None
        if target == UNKNOWN:
            return Fact("outside")
        return Fact("from", (target,))

    def _target(self, key, path):
        """As `_follow`, but only the top level leads into a model from outside the models."""
        target = self._follow(path)
        enters_a_model = target and model_of(target) and not model_of(key)
        is_hidden = enters_a_model and not key.startswith("transformers:") and target.count(".") > 2
        return UNKNOWN if is_hidden else target

    def _is_class_or_function(self, key):
        module, _, name = (key or "").partition(":")
        return bool(name) and self._scope(module)[name].kind in ("class", "def", "method")

    def _follow(self, path, seen=()):
        """The key of the definition, UNKNOWN for one that is not listed, or None for none."""
        module, *names = path.split(".")
        if module != self.package or path in seen:
            return UNKNOWN
        while names and (inner := self.legacy.get(f"{module}.{names[0]}", f"{module}.{names[0]}")):
            bound = self._scope(module).get(names[0])
            is_hidden = len(names) == 1 and bound and bound.tokens != (path,)
            if inner not in self.modules or is_hidden:
                break
            module, names = inner, names[1:]
        if not names:
            return f"{module}:"
        name, scope = ".".join(names), self._scope(module)
        if names[0] not in scope:
            return UNKNOWN if module in self.open or names[0].startswith("__") else None
        head = scope[names[0]]
        if head.kind in ("from", "copy"):
            target = self._follow(".".join((head.tokens[0], *names[1:])), (*seen, path))
            if head.kind == "from" or self._is_class_or_function(target):
                return target
        return f"{module}:{name}" if name in scope else UNKNOWN
