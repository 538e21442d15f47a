"""`--fix` on version gates."""

import itertools
import random
from textwrap import dedent
from types import SimpleNamespace

import pytest
from packaging.version import Version

WITH_TE = "import transformer_engine.pytorch as te\n"


def assert_fixed(checkout, before, after, *arguments):
    fixed = checkout.fixed(WITH_TE + dedent(before), *arguments)
    assert fixed.removeprefix("import compat\n") == WITH_TE + dedent(after)


@pytest.mark.parametrize(
    ("gate", "specifier", "expected"),
    [
        ('is_te_min_version("2.8.0")', ">=2.8", True),
        ('is_te_min_version("2.8.0.dev0")', ">=2.8", True),
        ('is_te_min_version("2.8.0", check_equality=False)', ">=2.8", None),
        ('is_te_min_version("2.8.1")', ">=2.8", None),
        ('not is_te_min_version("1.9")', ">=2.8", False),
        ('is_te_min_version("2.16.0.dev0")', ">=2.8,<2.16", False),
        ('is_te_min_version("2.10")', "==2.9.*", False),
        ('is_te_min_version("2.9.7")', "==2.9.*", None),
        # The range reaches past the catalog.
        ('is_te_min_version("2.99")', ">=2.8", None),
        ('is_te_min_version("1.9")', "<2.10", None),
        ('is_te_min_version("2.1")', ">=2.0", None),
        ('is_te_min_version("1.9")', "", None),
        ("get_te_version().major == 2", ">=2.8", None),
        ("get_te_version().major >= 2", ">=2.8", True),
        ("get_te_version().release[:2] == (2, 21)", ">=2.21", None),
        ("get_te_version().release[:2] < (2, 8)", ">=2.8", False),
        ("get_te_version().minor >= 2", ">=2.8", None),
        ('Version("2.3") <= get_te_version()', ">=2.8", True),
        ('get_te_version() == Version("2.9.0.dev0+5b3092a")', ">=2.8", None),
        ('get_te_version() == Version("2.3.0.dev0+5fdd7bb")', ">=2.8", False),
        ('is_te_min_version("2.9.0", check_equality=False)', "==2.9.0", None),  # 2.9.0+70f5366
        ('is_distil_te_min_version("1.0")', ">=2.8", None),
        ('is_te_min_version(\n    "1.0"  # why\n)', ">=2.8", None),
        ('is_te_min_version("soon")', ">=2.8", None),
        ('is_peft_min_version("0.1")', ">=2.8", None),
    ],
)
def test_a_gate_goes_only_if_every_version_in_the_range_answers_alike(
    checkout, gate, specifier, expected
):
    after = gate if expected is None else expected
    assert_fixed(checkout, f"x = {gate}\n", f"x = {after}\n", "--te", specifier)


def test_dead_code_goes_and_comments_stay(checkout):
    before = '''
        def run(x):
            # Why we check.
            assert is_te_min_version("1.0"), "too old"

            if x and is_te_min_version("2.0"):
                x = 1 if is_te_min_version("2.0") else 2
            elif not is_te_min_version("2.0"):
                # Old.
                x = 3
            elif is_te_min_version("2.1"):
                x = 4
            else:
                x = 5
            # Above.
            if is_te_min_version("2.0"):  # Beside.
                # Inside.
                def inner():
                    """One.

                    Two.
                    """
                    return """a
                    b"""
                return inner
            return None
        '''
    after = '''
        def run(x):
            # Why we check.

            if x:
                x = 1
            else:
                x = 4
            # Above.
            # Beside.
            # Inside.
            def inner():
                """One.

                Two.
                """
                return """a
                    b"""
            return inner
        '''
    assert_fixed(checkout, before, after)


def test_a_comment_inside_a_test_stays(checkout):
    before = 'if (\n    is_te_min_version("2.0")  # why\n):\n    run()\n'
    assert_fixed(checkout, before, "# why\nrun()\n")


def test_a_module_that_now_always_raises_keeps_its_code(checkout):
    before = 'if not is_te_min_version("2.12"):\n    raise ImportError\nrun()\n'
    assert_fixed(checkout, before, "raise ImportError\nrun()\n", "--te", "<2.10")


def test_a_gate_goes_together_with_the_guard_around_it(checkout):
    fixed = checkout.fixed("""\
        try:
            import transformer_engine as te
            if is_te_min_version("2.0"):
                new = True
        except ImportError:
            raise SystemExit
        """)
    assert fixed.endswith("if te is None:\n    raise SystemExit\nnew = True\n")


def test_a_gate_that_raises_without_the_package_stays(checkout):
    source = """\
        from importlib.metadata import version
        from packaging.version import Version
        {}
        too_old = Version(version("transformers")) < Version("4.0")
        """
    assert checkout.fixed(source.format("")) == dedent(source.format(""))
    assert checkout.fixed(source.format("import transformers")).endswith("too_old = False\n")


@pytest.mark.parametrize(
    ("flag", "helper", "module"),
    [("has_peft_config", "peft", "peft"), ("wanted", "mcore", "megatron.core")],
)
def test_other_flags_do_not_show_that_a_package_is_installed(checkout, flag, helper, module):
    source = f'x = {flag} and is_{helper}_min_version("0.1")\n'
    fixed = checkout.fixed(source, "--peft", ">=0.18", "--megatron", ">=0.15")
    assert fixed.endswith(f'x = {flag} and compat.resolve("{module}", None) is not None\n')


def test_a_dead_branch_that_makes_a_generator_stays(checkout):
    before = 'def f():\n    if not is_te_min_version("2.0"):\n        yield 1\n'
    assert_fixed(checkout, before, "def f():\n    if False:\n        yield 1\n")


def test_a_local_version_counts_only_if_nothing_else_is_assigned_to_it(checkout):
    source = """
        def one():
            version = get_te_version()
            return {}

        def two(version):
            if version is None:
                version = get_te_version()
            return version < Version("2.0")
        """
    assert_fixed(checkout, source.format('version < Version("2.0")'), source.format("False"))


def test_a_gate_that_also_tells_whether_te_is_installed_keeps_telling(checkout):
    fixed = checkout.fixed("""\
        if HAVE_TE and is_te_min_version("2.0"):
            a()
        elif HAVE_TE and is_te_min_version("1.0"):
            b()
        slow = not is_te_min_version("2.0")
        """)
    assert fixed == dedent("""\
        import compat

        if HAVE_TE:
            a()
        slow = compat.resolve("transformer_engine", None) is None
        """)


KEYWORD = """
    def build(kind):
        options = {{}}
        if {}:
            options["return_max_logit"] = True
        return te.DotProductAttention(1, 1, **options)
    """
ACCEPTS = 'compat.accepts("transformer_engine.pytorch.DotProductAttention", "return_max_logit")'


@pytest.mark.parametrize("minimum", ["2.9", "2.8.5", "2.10", "2.6"])
def test_a_gate_becomes_accepts_only_where_they_agree(checkout, minimum):
    gate = f'is_te_min_version("{minimum}")'
    after = ACCEPTS if minimum in ("2.9", "2.8.5") else gate
    arguments = ("--te", ">=2.4", "--unsafe-fixes")
    assert_fixed(checkout, KEYWORD.format(gate), KEYWORD.format(after), *arguments)


def test_a_gate_for_a_whole_class_is_not_taken_for_its_keyword(checkout):
    source = 'if is_te_min_version("2.9"):\n    te.autocast(enabled=True)\n'
    assert_fixed(checkout, source, source)


def random_test(rng, depth=2):
    choice = rng.randrange(8 if depth else 4)
    if choice < 2:
        return f'is_te_min_version("{rng.choice(["1.0", "2.8", "2.10", "2.16"])}")'
    if choice < 4:
        return rng.choice(["a", "b", "HAVE_TE", "note(a)", 'get_te_version() < Version("2.2")'])
    x, y, z = (random_test(rng, depth - 1) for _ in range(3))
    return [f"(not {x})", f"({x} and {y})", f"({x} or {y})", f"({x} if {y} else {z})"][choice - 4]


def random_block(rng, depth=2):
    lines = []
    for _ in range(rng.randint(1, 2)):
        choice, test = rng.randrange(6 if depth else 3), random_test(rng)
        if choice < 3:
            lines.append([f"note({test})", f"assert {test}", f"return {test}"][choice])
            continue
        for header in (f"if {test}:", f"elif {random_test(rng)}:", "else:")[: choice - 2]:
            lines += (header, *(f"    {line}" for line in random_block(rng, depth - 1)))
    return lines


def traces(source, version):
    """What each function does for each input, under a version helper like Megatron's."""
    installed, notes = Version(version or "0"), []
    names = {
        "HAVE_TE": bool(version),
        "Version": Version,
        "get_te_version": lambda: installed,
        "is_te_min_version": lambda minimum: installed >= Version(minimum),
        "note": lambda value: notes.append(repr(value)) or value,
        "compat": SimpleNamespace(resolve=lambda name, default: version or default),
    }
    exec(source.replace("import compat\n", ""), names)
    functions = [value for name, value in names.items() if name.startswith("case")]
    for function, a, b in itertools.product(functions, (None, "a"), (0, 2)):
        try:
            notes.append(repr(function(a, b)))
        except AssertionError:
            notes.append("refused")
    return notes


@pytest.mark.slow
def test_random_gates_do_the_same_after_the_fix(checkout):
    rng = random.Random(0)
    blocks = ("\n    ".join(random_block(rng)) for _ in range(60))
    before = "".join(f"def case{i}(a, b):\n    {block}\n" for i, block in enumerate(blocks))
    after = checkout.fixed(before, "--te", ">=2.8,<2.16")
    assert not any(gone in after for gone in ('"1.0"', '"2.2"', '"2.8"', '"2.16"'))
    for version in (None, "2.8.0", "2.10.0", "2.15.3"):
        assert traces(after, version) == traces(before, version)
