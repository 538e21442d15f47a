"""The tool that writes the catalogue, on small wheels."""

import zipfile
from textwrap import dedent

import pytest
from hypothesis import given
from hypothesis import strategies as st
from packaging.version import Version

from compat._registry.catalogue.by_hand import ADVICE, RENAMES
from compat._registry.catalogue.queries import FOLDER, TITLES, UNKNOWN, Catalogue, load
from compat._registry.catalogue.records import Fact, parse, read, render, write

pytest.importorskip("griffe")
from tools.catalogue import __main__ as command
from tools.catalogue import index
from tools.catalogue.pins import new_pins
from tools.catalogue.weaving import assemble, unweave
from tools.catalogue.wheels import read_wheel

THING = "class Thing:\n  def a(self): ...\n  def b(self): ...\n  def c(self): ...\n"


def write_wheel(path, files, package="peft"):
    with zipfile.ZipFile(path, "w") as wheel:
        for name, source in ({"__init__": ""} | files).items():
            wheel.writestr(f"{package}/{name}.py", dedent(source))
    return path


@pytest.fixture
def catalogue_of(tmp_path):
    def build(*releases):
        wheels = (write_wheel(tmp_path / "a.whl", files) for files in releases)
        snapshots = {
            Version(f"1.{at}"): read_wheel(wheel, "peft") for at, wheel in enumerate(wheels)
        }
        return Catalogue(parse(render(assemble("peft", snapshots))))

    return build


def test_it_lists_what_an_import_would_bind(catalogue_of):
    source = """
        from typing import TYPE_CHECKING
        from .a import *
        from .a import Thing as Renamed, __version__ as version
        if TYPE_CHECKING:
            from .a import _hidden
        try:
            from .a import _hidden as optional
        except ImportError:
            optional = None
        first, second = 1, 2
        temporary = 1
        del temporary
        Alias = Renamed
        if __name__ == "__main__":
            script = 1
    """
    catalogue = catalogue_of({"__init__": source, "a": f"{THING}def _hidden(): ..."})
    expected = {
        **dict.fromkeys(("Thing", "Renamed", "Alias"), "peft.a:Thing"),
        **dict.fromkeys(("_hidden", "temporary", "script"), None),
        "optional": "peft.a:_hidden",
        "second": "peft:second",
        **dict.fromkeys(("TYPE_CHECKING", "version"), UNKNOWN),
    }
    assert {name: catalogue.follow(f"peft.{name}", 0) for name in expected} == expected


def test_it_marks_the_names_that_need_an_optional_package(catalogue_of):
    source = """
        if is_torch_available():
            import torch
            if is_apex_available() and recent:
                from apex import amp
        if is_xla_available():
            import xla.model as xm
            HAVE_XLA = True
        else:
            HAVE_XLA = False
        def load():
            global HAVE_XLA, kernel
        __getattr__ = deprecate_attr(__name__, rename={"Old": (New, "9.0")})
    """
    tokens = catalogue_of({"a": source}).fact("peft.a:", 0).tokens
    assert tokens == ("Old?", "amp?is_apex_available", "kernel?", "xm?is_xla_available")


def test_it_lists_the_members_that_slots_and_decorators_make(catalogue_of):
    source = """
        from dataclasses import dataclass
        from huggingface_hub.dataclasses import strict
        class Slotted:
            __slots__ = ("first", "second")
        @strict(accept_kwargs=True)
        @dataclass(slots=True)
        class Config:
            size: int
        @dataclass
        class Plain:
            size: int
    """
    follow = catalogue_of({"a": source}).follow
    for name in ("Slotted.first", "Slotted.second", "Config.size", "Config.validate"):
        assert follow(f"peft.a.{name}", 0) == f"peft.a:{name}"
    assert follow("peft.a.Plain.size", 0) is follow("peft.a.Plain.validate", 0) is None


def test_a_module_that_swaps_itself_or_fills_its_globals(catalogue_of):
    files = {
        "new": "def _private(): ...",
        "old": "import sys\nfrom peft import new as _module\nsys.modules[__name__] = _module",
        "user": "from .old import _private",
        "filled": "for name in NAMES:\n  globals()[name] = 1",
    }
    follow = catalogue_of(files).follow
    assert follow("peft.old._private", 0) == follow("peft.user._private", 0) == "peft.new:_private"
    assert (follow("peft.old.other", 0), follow("peft.filled.other", 0)) == (None, UNKNOWN)


def test_parameters_of_functions_and_of_inherited_dataclasses(catalogue_of):
    source = """
        from dataclasses import dataclass, field
        @deprecate_kwarg("old", "9.0", new_name="c")
        def f(a, /, b=1, *, c, **rest): ...
        @dataclass
        class Base:
            x: int
            hidden: int = field(init=False)
        @dataclass
        class Derived(Base):
            y: list = field(default_factory=list)
    """
    tokens = catalogue_of({"a": source}).parameter_tokens
    assert tokens("peft.a:f", 0) == ("a", "/", "b=", "*", "c", "**rest", "old>c")
    assert tokens("peft.a:Derived", 0) == ("x", "y=")


@pytest.mark.parametrize(
    ("releases", "is_move"),
    [
        ([{"a": THING}, {"b": THING}], True),
        ([{"a": THING}, {}, {"b": THING}], True),
        ([{"a": THING}, {"a": "from .b import Thing", "b": "class Thing: rewritten = 1"}], True),
        ([{"a": THING}, {"a": "class Thing(Other): ...", "b": THING}], True),
        ([{"a": THING}, {"b": "class Thing: unrelated = 1"}], False),
        ([{"a": THING}, {"a": THING, "b": THING}], False),
        ([{"a": THING, "c": THING}, {"b": THING, "c": THING}], False),
    ],
    ids=["moved", "after a gap", "redirected", "shimmed", "stranger", "copied", "one of a family"],
)
def test_moves(catalogue_of, releases, is_move):
    assert ("peft.b:Thing" in catalogue_of(*releases).lineage("peft.a:Thing")) is is_move


@pytest.mark.parametrize(("parameters", "is_followed"), [("a, b, c=1", True), ("b, a", False)])
def test_a_rename_is_followed_only_if_calls_stay_the_same(catalogue_of, parameters, is_followed):
    catalogue = catalogue_of(
        {"a": "def old(a, b): ..."}, {"a": f"def new({parameters}): ...\nold = new"}
    )
    assert ("peft.a:new" in catalogue.lineage("peft.a:old")) is is_followed


def test_a_bare_name_keeps_its_meaning_when_a_namesake_arrives(catalogue_of):
    first = {"a": THING, "m": "def mover(a): ..."}
    second = {"a": THING, "b": "Thing = 1", "n": "def mover(a): ..."}
    assert new_pins([catalogue_of(first)], [catalogue_of(first, second)]) == {
        "Thing": "peft.a.Thing"
    }


TOKENS = st.lists(st.sampled_from(["a", "b=", "c", "*", "**d", "e>a"]), unique=True).map(tuple)
FACTS = st.builds(Fact, st.sampled_from(["def", "method"]), TOKENS) | st.just(Fact("value"))


@given(
    st.lists(st.dictionaries(st.sampled_from(["peft:f", "peft:g"]), FACTS), min_size=1, max_size=6)
)
def test_the_text_loses_nothing(releases):
    root = {"peft:": Fact("module")}
    snapshots = {Version(f"1.{at}"): root | facts for at, facts in enumerate(releases)}
    assert unweave(parse(render(assemble("peft", snapshots)))) == snapshots


def test_one_command_adds_a_release_and_changes_only_its_lines(tmp_path, monkeypatch, capsys):
    old = {"a": THING, "b": "def stays(x): ..."}
    wheels = {"0.17": old, "0.18": {"b": old["b"], "c": THING}}
    for version, files in wheels.items():
        write_wheel(tmp_path / f"peft-{version}-py3-none-any.whl", files)
    first = {Version("0.17"): read_wheel(tmp_path / "peft-0.17-py3-none-any.whl", "peft")}
    (tmp_path / "peft.txt").write_text(render(assemble("peft", first)))
    (tmp_path / "pinned.txt").touch()
    monkeypatch.setattr(command, "FOLDER", tmp_path)
    monkeypatch.setattr(command, "PINNED", tmp_path / "pinned.txt")
    monkeypatch.setattr(index, "COVERED", ["peft"])
    monkeypatch.setattr(index, "published", lambda package: list(map(Version, wheels)))

    assert command.main(["--due"]) == 1
    assert command.main(["--wheels", str(tmp_path)]) == 0
    assert "moved: peft.a:Thing to peft.c:Thing" in capsys.readouterr().out
    assert " d stays x\n" in (tmp_path / "peft.txt").read_text()
    assert command.main(["--due"]) == 0


LAZY = "if True:\n  modules[__name__] = _LazyModule(define_import_structure({}))"


def test_a_model_has_its_own_part_with_its_exports_and_moves(tmp_path):
    def release(module):
        files = {
            "__init__": LAZY.format("here / 'models'"),
            "base": "class Base:\n  def run(self, x): ...",
            "user": "from .models.owl import OwlNet",
            "models/owl/__init__": LAZY.format("here"),
            "models/owl/modular_owl": "not Python",
            f"models/owl/{module}": """
                from ...base import Base
                __all__ = ["OwlNet", "Barn"]
                class OwlNet(Base):
                    def hoot(self): ...
                class Barn: ...
            """,
        }
        return read_wheel(write_wheel(tmp_path / "a.whl", files, "transformers"), "transformers")

    snapshots = {Version("1"): release("old"), Version("2"): release("new")}
    write(tmp_path, assemble("transformers", snapshots))
    records = read(tmp_path, "transformers")
    catalogue, owl = Catalogue(records), "transformers.models.owl"
    expected = {
        "transformers.OwlNet": f"{owl}.new:OwlNet",
        "transformers.Barn": f"{owl}.new:Barn",
        "transformers.OwlNest": None,
        "transformers.user.OwlNet": UNKNOWN,
        f"{owl}.OwlNet.run": "transformers.base:Base.run",
        f"{owl}.new.Base": "transformers.base:Base",
        f"{owl}.old.OwlNet": None,
        f"{owl}.modular_owl.anything": UNKNOWN,
    }
    assert {path: catalogue.follow(path, 1) for path in expected} == expected
    assert catalogue.lineage(f"{owl}.old:OwlNet") == (f"{owl}.new:OwlNet", f"{owl}.old:OwlNet")
    assert "transformers:OwlNet" not in records.entries
    assert unweave(records) == snapshots


@pytest.mark.slow
@pytest.mark.parametrize("package", TITLES)
def test_the_shipped_catalogue_is_in_the_tools_own_form(package, tmp_path):
    write(tmp_path, read(FOLDER, package))
    written = {file.name: file.read_bytes() for file in tmp_path.iterdir()}
    shipped = {file.name: file.read_bytes() for file in FOLDER.glob(f"{package}.*txt")}
    assert written.keys() == shipped.keys()
    assert [name for name in shipped if written[name] != shipped[name]] == []


def test_each_row_by_hand_names_something_that_a_release_has():
    catalogue = load("transformer_engine")
    for keys in (*RENAMES, *((key,) for key in ADVICE)):
        module, _, name = keys[0].partition(":")
        homes = catalogue.lineage(f"{module}:{name.partition('.')[0]}")
        spellings = [".".join((home, *name.split(".")[1:])) for home in homes]
        assert "MXFP4" in name or any(map(catalogue.listed_in, spellings)), keys
