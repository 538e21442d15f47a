"""Installs that have only bytecode, or lie in a zip file, give the answers of a usual one."""

import ast
import shutil
from textwrap import dedent

import pytest

from compat._registry.kwargs_uses import in_bytecode, in_source
from tests.registry.test_accepts import SUBCLASSES
from tests.registry.test_resolve_unlisted import OLD_PATH, OUTCOME, ROPE, P

READERS = """
    def reads(**kwargs): return kwargs.pop("a", None), kwargs["b"], "c" in kwargs
    def drops(a, **kwargs): return "b"
    def hands_on(**kwargs): return print(**kwargs)
    class Object:
        def __call__(self, **kwargs): return kwargs.get("a")
    instance = Object()
    import functools
    partial = functools.partial(drops)
"""
TAKEN = {
    "reads": "abc",
    "drops": "a",
    "hands_on": "abcd",
    "instance": "a",
    "partial": "a",
    "MadeChild": "ab",
    "NamesItsBase": "ac",
    "Mapping": "abcd",
    "Child": "ab",
    "Child.run": "ab",
    "Child.build": "ac",
}


def zip_up(machine, package):
    archive = shutil.make_archive(machine.site / "zipped", "zip", machine.site, package)
    shutil.rmtree(machine.site / package)
    machine.variables["PYTHONPATH"] = f"{machine.site}:{archive}"


def repackage(machine, package, form):
    if "bytecode" in form:
        machine.strip_source(package)
    if "zipped" in form:
        zip_up(machine, package)


FORMS = ["bytecode", "zipped", "zipped bytecode"]


@pytest.mark.parametrize("form", ["source", *FORMS, "exec"])
def test_accepts(machine, form):
    source = dedent(SUBCLASSES) + dedent(READERS)
    machine.add_package("peft", "0.22.0", f"exec({source!r})" if form == "exec" else source)
    repackage(machine, "peft", form)
    code = f"""
        taken = lambda name: "".join(k for k in "abcd" if compat.accepts("peft." + name, k))
        print({{name: taken(name) for name in {[*TAKEN]}}})
    """
    assert machine.output_of(code) == str(TAKEN)


@pytest.mark.parametrize(
    "body",
    [
        "pass",
        "return 'a', x.get('a'), k.get('b', 1 if x else 2), k.pop('c', x or [])",
        "k['a'] = x; del k['b']; return 'c' not in k",
        "return k.get('a' + x)",
        "return k.get('a{}'.format(x))",
        "return k[x]",
        "k = {}",
        "return x, k",
        "y = x; k.get('a')",
        "return lambda: k.get('a')",
        "return [k.get('a') for _ in x]",
        "return {**k}",
        "super().f(1 if x else 2, *x, y=x.g(), **k)",
        "super(B, x).f(**k)",
        "B.f(x, **x, **k)",
        "x.y.f(super().f(), **k)",
        "g(x.f(), **k)",
        "try: g()\n except E: return super().f(x and 1, **k)",
    ],
)
def test_bytecode_shows_the_uses_that_source_does(body):
    source = f"def f(x, **k):\n {body}"
    assert in_bytecode(compile(source, "", "exec"), "k") == in_source(ast.parse(source), "k")


@pytest.mark.parametrize("compiled", ["int.__call__", "Opaque()"])
def test_compiled_code_that_hides_its_keywords_is_an_error(machine, compiled):
    source = f"""
        class Opaque:
            __signature__ = property(lambda self: int("no signature"))
            def __call__(self): ...
        f = {compiled}
    """
    machine.add_package("peft", "0.22.0", source)
    error = machine.python("-c", "import compat; compat.accepts('peft.f', 'x')").stderr
    assert "Unsupported: Cannot tell whether" in error
    assert "catch TypeError" in error


def test_bytecode_of_an_unknown_python_is_an_error(machine):
    machine.add_package("peft", "0.22.0", "def f(a, **kwargs): kwargs.get('b')")
    machine.strip_source("peft")
    code = """
        from compat._registry import kwargs_uses
        kwargs_uses._steps = lambda code: []
        print(compat.accepts("peft.f", "a"))
        try:
            compat.accepts("peft.f", "b")
        except NotImplementedError as error:
            print(error)
    """
    assert machine.output_of(code).startswith("True\nCannot tell whether f takes 'b'")


@pytest.fixture
def fork(machine):
    machine.add_torch()
    machine.add_te("2.99.0.dev0+abc")
    machine.write(f"{P}/explosive.py", "raise SystemExit('every module was imported')")
    machine.write(f"{P}/new/__init__.py", "from .place import apply_rotary_pos_emb")
    rope = ROPE.replace("=None)", "=None, cp_size=1, cp_rank=0, interleaved=0)")
    machine.write(f"{P}/new/place.py", rope)
    machine.write(f"{P}/stranger.py", "def apply_rotary_pos_emb(q, k): ...")
    machine.write(f"{P}/one.py", "def brand_new(a, b): return a + b")
    machine.write(f"{P}/user.py", "from .one import brand_new")
    return machine


@pytest.mark.parametrize("form", FORMS)
def test_moved_and_new_names_are_found(fork, form):
    repackage(fork, "transformer_engine", form)
    assert fork.output_of(OUTCOME.format(OLD_PATH) + OUTCOME.format("brand_new")) == "rope\n3"


@pytest.mark.parametrize("name", [OLD_PATH, "brand_new"])
def test_a_frozen_install_says_that_it_was_not_searched(fork, name):
    freeze = """
    import shutil, transformer_engine
    shutil.rmtree("transformer_engine")
    """
    assert "cannot be searched" in fork.output_of(freeze + OUTCOME.format(name))
