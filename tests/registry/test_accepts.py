import pytest

import compat
from tests.registry.test_resolve_releases import since


@pytest.mark.te
@pytest.mark.parametrize(
    ("name", "keyword", "first"),
    [
        ("Linear", "delay_wgrad_compute", 3),
        ("Linear", "save_original_input", 6),
        ("DotProductAttention", "softmax_type", 8),
        ("DotProductAttention.forward", "num_splits", 10),
        ("get_cpu_offload_context", "retain_pinned_cpu_buffers", 10),
        ("GroupedLinear", "single_grouped_weight", 14),
        ("autocast", "recipe", 9),
        ("DelayedScaling", "margin", 0),
        ("RMSNorm", "device", 0),  # handed on to its base class
        ("checkpoint", "use_reentrant", 0),  # taken out of **kwargs
        ("checkpoint", "any_keyword", 0),  # handed on to the function
        ("Linear", "self", 99),
        ("parallel_cross_entropy", "overwrite_input", 19),  # an `apply` before 2.10
        ("ops.Linear", "bias", 0),
        ("NVFP4Tensor", "with_gemm_swizzled_scales", 12),
        ("Float8Tensor", "requires_grad", 0),  # handed on from `__new__` to `__new__`
        ("Float8Tensor", "no_such_keyword", 99),
        ("RMSNorm", "training", 99),
        ("DelayedScaling", "no_such_keyword", 99),  # pydantic would drop it
    ],
)
def test_keywords_by_release(name, keyword, first):
    assert compat.accepts(name, keyword) is since(first)


def test_an_absent_package_takes_nothing_and_an_unknown_name_is_an_error(machine):
    assert machine.output_of("print(compat.accepts('Linear', 'bias'))") == "False"
    with pytest.raises(ValueError, match="Did you mean 'GroupedLinear'"):
        compat.accepts("GropedLinear", "bias")
    with pytest.raises(ValueError, match="Did you mean 'forward'"):
        compat.accepts("DotProductAttention.fowrard", "num_splits")
    with pytest.raises(ValueError, match="cannot be a keyword"):
        compat.accepts("Linear", "bias=")


def test_what_is_not_callable_is_refused(machine):
    machine.add_package("peft", "0.22.0", "flag = 1")
    error = machine.python("-c", "import compat; compat.accepts('peft.flag', 'x')").stderr
    assert "InvalidType: 'peft.flag' is not callable" in error


def test_positional_only_names_and_the_name_of_kwargs_are_no_keywords(machine):
    machine.add_package("peft", "0.22.0", "def f(a, /, b, *rest, c, **more): more.get('d')")
    code = "print([k for k in 'a b rest c more d e'.split() if compat.accepts('peft.f', k)])"
    assert machine.output_of(code) == "['b', 'c', 'd']"


SUBCLASSES = """
    class Made:
        def __new__(cls, a=0):
            return super().__new__(cls)

    class MadeChild(Made):
        def __new__(cls, b=0, **kwargs):
            return super().__new__(cls, **kwargs)

    class NamesItsBase(MadeChild):
        def __new__(cls, c=0, **kwargs):
            return Made.__new__(cls, **kwargs)

    class Mapping(dict): ...

    class Error(Exception): ...

    class Both:
        def __new__(cls, a=0, b=0):
            return super().__new__(cls)

        def __init__(self, b=0, c=0): ...

    class Base:
        def __init__(self, a=0): ...
        def run(self, a=0): ...

        @classmethod
        def build(cls, a=0): ...

    class Mixin:
        def run(self, b=0, **kwargs):
            super().run(**kwargs)

    class Child(Mixin, Base):
        def __new__(cls, *args, **kwargs):
            return super().__new__(cls)

        def __init__(self, b=0, **kwargs):
            super().__init__(**kwargs)

        @classmethod
        def build(cls, c=0, **kwargs):
            super().build(**kwargs)
"""


@pytest.mark.parametrize(
    ("name", "taken"),
    [
        ("MadeChild", "ab"),
        ("NamesItsBase", "ac"),
        ("Mapping", "abcd"),
        ("Error", ""),
        ("Both", "b"),
        ("Child", "ab"),
        ("Child.run", "ab"),
        ("Child.build", "ac"),
    ],
)
def test_kwargs_that_go_to_a_base_take_what_a_call_takes(machine, name, taken):
    machine.add_package("peft", "0.22.0", SUBCLASSES)
    code = f"""
        import contextlib, peft
        for keyword in "abcd":
            print(keyword * compat.accepts("peft.{name}", keyword), end="")
        print(end=" ")
        for keyword in "abcd":
            with contextlib.suppress(TypeError):
                peft.{name.replace(".", "().")}(**{{keyword: 1}})
                print(keyword, end="")
    """
    assert machine.output_of(code) == f"{taken} {taken}".strip()


def test_a_torch_layer_takes_its_keywords_from_a_subclass(monkeypatch):
    torch, peft = pytest.importorskip("torch"), pytest.importorskip("peft")

    class Child(torch.nn.Linear):
        def __init__(self, **kwargs):
            super().__init__(2, 2, **kwargs)

    monkeypatch.setattr(peft, "Child", Child, raising=False)
    assert compat.accepts("peft.Child", "bias")
    assert not compat.accepts("peft.Child", "other")


def test_an_autograd_functions_apply_takes_what_a_call_takes(monkeypatch):
    torch, peft = pytest.importorskip("torch"), pytest.importorskip("peft")

    class Classic(torch.autograd.Function):  # as TE's `parallel_cross_entropy` is before 2.10
        @staticmethod
        def forward(ctx, x, scale=1):
            return x * scale

    class WithSetup(torch.autograd.Function):
        @staticmethod
        def forward(x, scale=1):
            return x * scale

        @staticmethod
        def setup_context(ctx, inputs, output): ...

    for owner in (Classic, WithSetup):
        monkeypatch.setattr(peft, owner.__name__, owner.apply, raising=False)
        for keyword in ("scale", "ctx", "other"):
            try:
                works = owner.apply(torch.ones(()), **{keyword: 2}) == 2
            except TypeError:
                works = False
            assert compat.accepts(f"peft.{owner.__name__}", keyword) == works
