"""Makes the import paths of transformers 4 work on 5.

The catalog decides what a path gives, so no module is imported before its user asks for it.
"""

import importlib
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import cache, partial
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NoReturn

from compat._environment.packages import load_package
from compat._registry.aliases import ALIAS_MODULE_DOC, Aliases, Getter, serve
from compat._registry.catalogue.queries import UNKNOWN, load
from compat._registry.catalogue.records import name_of, path_of
from compat._registry.locating import find, find_key, read
from compat._registry.names import Meaning
from compat._registry.symbols import resolve
from compat._utils.errors import Unsupported
from compat._utils.handle import set_attribute

_PACKAGE = "transformers"
# Removed functions, and the path of one that answers alike.
_EQUIVALENTS = {
    **{
        f"transformers.models.{model}.tokenization_{model}:bytes_to_unicode": (
            "transformers.convert_slow_tokenizer.bytes_to_unicode"
        )
        for model in ("clip", "gpt2", "qwen2", "roberta")
    },
    "transformers.utils.hub:is_offline_mode": "huggingface_hub.is_offline_mode",
    **{
        f"transformers.utils.import_utils:is_{name}_available": "transformers.is_torch_available"
        for name in ("torch_fx", "torch_sdpa", "torch_compile", "torchdynamo")
    },
}
# Features that transformers 5 has dropped, and that model files import without needing them to
# run. By the start of their keys.
_DROPPED = {
    "ONNX export": ("transformers.onnx.config:", "transformers.onnx.utils:"),
    "head pruning": (
        "transformers.pytorch_utils:find_pruneable_heads_and_indices",
        "transformers.pytorch_utils:prune_",
    ),
    "`parallelize`": ("transformers.utils.model_parallel_utils:",),
}


def is_past_transformers_4() -> bool:
    version = load_package(_PACKAGE).version
    return version is None or version.major > 4


def alias_transformers_names(rebuilt: Mapping[str, object]) -> Aliases:
    """Serve the paths of the last transformers 4. `rebuilt` has removed objects, by key."""
    paths = _Paths(rebuilt)
    added, left_out = [], {}
    for key in paths.listed():
        getter, reason = paths.outcome(key)
        if reason:
            left_out[path_of(key)] = reason
        elif getter:
            added.append(path_of(key))
    first = sys.modules[_PACKAGE]
    resolve("transformers.processing_utils")  # it puts a second copy of the package in sys.modules
    with ExitStack() as changes:
        finder = _Finder(paths, changes.enter_context(ExitStack()))
        loaded = [module for name, module in list(sys.modules.items()) if _is_inside(name)]
        for module in dict.fromkeys([first, *filter(None, loaded)]):
            finder.serve(module)
        sys.meta_path.insert(0, finder)
        changes.callback(sys.meta_path.remove, finder)
        return Aliases(changes.pop_all().close, tuple(added), left_out)


def _is_inside(module: str) -> bool:
    return module.partition(".")[0] == _PACKAGE


class _Paths:
    """What each path of the last transformers 4 can give on the installed release."""

    def __init__(self, rebuilt: Mapping[str, object]) -> None:
        self._catalogue, self._rebuilt = load(_PACKAGE), rebuilt
        releases = self._catalogue.releases
        self._old = sum(version.major == 4 for version in releases.versions) - 1
        self._now = max(releases.most_like(load_package(_PACKAGE).version), self._old + 1)
        self.outcome = cache(self._outcome)

    def listed(self) -> list[str]:
        """Keys of the lost paths outside the models' folders, which take seconds to read."""
        keys = (key for keys in self._catalogue.keys_by_name.values() for key in keys)
        return [key for key in keys if self._is_lost(key) and not self._has_stock_shim(key)]

    def getter(self, module: str, name: str) -> Getter | None:
        key = f"{module}:{name}"
        return self.outcome(key)[0] if not name.startswith("__") and self._is_lost(key) else None

    def names(self, module: str) -> list[str]:
        """Those that it can serve from a module."""
        names = map(name_of, self._catalogue.members(f"{module}:"))
        return [name for name in names if self.getter(module, name)]

    def is_package_of_aliases(self, module: str) -> bool:
        inner = (key for key in self._catalogue.entries if key.startswith(f"{module}."))
        return any(self.names(key[:-1]) for key in inner if key.endswith(":"))

    def _is_lost(self, key: str) -> bool:
        if self._catalogue.fact(key, self._now):
            return False
        definition = self._catalogue.definition(key, self._old)
        return not (definition is None or definition == UNKNOWN or definition.endswith(":"))

    def _has_stock_shim(self, key: str) -> bool:
        """transformers serves a few removed modules itself, which have no files to catalog."""
        module, _, name = key.partition(":")
        if module.count(".") != 1 or self._catalogue.kind(f"{module}:", self._now) == "module":
            return False
        return name in _names_in(module)

    def _outcome(self, key: str) -> tuple[Getter | None, str]:
        """How to get the object, and why it does not work if it does not."""
        catalogue = self._catalogue
        old = str(catalogue.definition(key, self._old))
        if old in self._rebuilt:
            return partial(self._rebuilt.__getitem__, old), ""
        if old in _EQUIVALENTS:
            return partial(_get, _EQUIVALENTS[old]), ""
        if fast := self._fast_tokenizer(old):
            return partial(_get, path_of(fast)), ""
        now = Meaning(catalogue, old).definition(self._now)
        if now is None or now == UNKNOWN:
            for feature, starts in _DROPPED.items():
                if old.startswith(starts) and catalogue.kind(old, self._old) in ("class", "def"):
                    reason = f"transformers 5 has dropped {feature}"
                    stand_in = partial(_stand_in, old, reason)
                    return stand_in, f"{reason}: it imports, and raises when called"
            return None, "this release has no such object"
        if now.startswith("transformers.cli"):  # many of its modules need optional packages
            return None, "it belongs to the command line"
        before, after = catalogue.parameters(old, self._old), catalogue.parameters(now, self._now)
        # An object that is still where it was defined is the same one through any import.
        if now != old and before and after and not before.is_called_like(after):
            return None, "its arguments differ in this release"
        return partial(_get, path_of(now)), ""

    def _fast_tokenizer(self, old: str) -> str | None:
        """The class that has taken the name without "Fast", if it is fast itself."""
        module, _, name = old.partition(":")
        if not (module.endswith("_fast") and name.endswith("TokenizerFast")):
            return None
        key = f"{module.removesuffix('_fast')}:{name.removesuffix('Fast')}"
        now = self._catalogue.definition(key, self._now)
        bases = self._catalogue.ancestors(now, self._now) if now else ()
        return now if any(base.endswith(":TokenizersBackend") for base in bases) else None


@cache
def _names_in(module: str) -> frozenset[str]:
    return frozenset(vars(sys.modules[module]) if find_key(f"{module}:") else ())


def _get(path: str) -> Any:
    home = find(path)
    if home is None:  # this build differs from its release, or lacks an optional package
        raise AttributeError(f"{path} does not exist in this build of transformers")
    return read(home)


@cache
def _stand_in(key: str, reason: str) -> type:
    """A class, since configs subclass those for ONNX."""

    def refuse(*_: object, **__: object) -> NoReturn:
        raise Unsupported(f"{path_of(key)} cannot be used: {reason}. Use transformers 4 for that.")

    return type(name_of(key), (), {"__new__": refuse, "__module__": key.partition(":")[0]})


class _Finder:
    """Adds the names to each module as it is imported, and makes the modules that are gone."""

    def __init__(self, paths: _Paths, changes: ExitStack) -> None:
        self._paths, self._changes = paths, changes

    def serve(self, module: ModuleType) -> None:
        serve(module, partial(self._paths.getter, module.__name__), self._changes)

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if not _is_inside(name):
            return None
        others = (finder for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec and spec.loader:
            spec.loader = _Then(spec.loader, self.serve)  # type: ignore[assignment]
        elif not spec and (self._paths.names(name) or self._paths.is_package_of_aliases(name)):
            spec = ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]
        return spec

    def create_module(self, _: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__
        public = [own for own in self._paths.names(name) if not own.startswith("_")]
        vars(module).update(__doc__=ALIAS_MODULE_DOC, __all__=public)
        self.serve(module)
        outer, _, own = name.rpartition(".")
        self._changes.callback(sys.modules.pop, name, None)
        self._changes.callback(set_attribute(importlib.import_module(outer), own, module))


class _Then:
    """A loader that calls a function on the module that it has run, and then steps aside."""

    def __init__(self, loader: Any, then: Callable[[ModuleType], None]) -> None:
        self._loader, self._then = loader, then

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._then(sys.modules.get(module.__name__, module))  # a lazy package replaces itself
