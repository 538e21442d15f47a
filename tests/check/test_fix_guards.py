"""`--fix` on guards and moved imports: the text that it writes, and that it means the same."""

import re
from textwrap import dedent

import pytest

import compat
from compat._registry.catalogue.queries import load

TE = "transformer_engine.pytorch"
UNSAFE = "--unsafe-fixes"

# By name, the code and what it becomes, without the import of compat.
SAFE = {
    "placeholder": (
        f"""
        try:
            from {TE} import autocast  # from 2.9
        except ImportError:
            autocast = None
        """,
        f"""
        autocast = compat.resolve("{TE}.autocast", None)  # from 2.9
        """,
    ),
    "flag": (
        """
        LIMIT = 1
        # Optional.
        try:
            import transformer_engine as te

            HAVE_TE = True
        except (ImportError, ModuleNotFoundError):
            HAVE_TE = False
        """,
        """
        LIMIT = 1
        # Optional.
        te = compat.resolve("transformer_engine", None)
        HAVE_TE = te is not None
        """,
    ),
    "all or nothing": (
        f"""
        try:
            from {TE} import Linear, autocast
        except Exception:
            Linear = autocast = None
        """,
        f"""
        Linear = compat.resolve("{TE}.Linear", None)
        autocast = compat.resolve("{TE}.autocast", None)
        if Linear is None or autocast is None:
            Linear = autocast = None
        """,
    ),
    "fallback": (
        f"""
        try:
            from {TE} import Linear as Base
        except ImportError:  # pragma: no cover
            # No TE here.
            from collections import Counter as Base
            SLOW = True
        else:
            SLOW = False
        """,
        f"""
        # pragma: no cover
        Base = compat.resolve("{TE}.Linear", None)
        if Base is not None:
            SLOW = False
        else:
            # No TE here.
            from collections import Counter as Base
            SLOW = True
        """,
    ),
    "early exit": (
        f'''
        def pick():
            try:
                import {TE}

                def name():
                    """One.

                    Two.
                    """
            except ImportError:
                return None
            return transformer_engine.pytorch
        picked = pick()
        ''',
        f'''
        def pick():
            transformer_engine = compat.resolve("transformer_engine", None)
            if transformer_engine is None or compat.resolve("{TE}", None) is None:
                return None

            def name():
                """One.

                Two.
                """
            return transformer_engine.pytorch
        picked = pick()
        ''',
    ),
    "chain of paths": (
        f"""
        try:
            from {TE}.quantized_tensor import QuantizedTensor as Q
            OK = True
        except ImportError:
            try:
                from {TE}.tensor.quantized_tensor import QuantizedTensor as Q
                OK = True
            except ImportError:
                OK = False
        """,
        f"""
        Q = compat.resolve("{TE}.quantized_tensor.QuantizedTensor", None)
        OK = Q is not None
        """,
    ),
    "nested": (
        f"""
        try:
            from {TE} import Linear
            try:
                from {TE} import autocast
            except ImportError:
                autocast = None
        except ImportError:
            Linear = autocast = None
        """,
        f"""
        Linear = compat.resolve("{TE}.Linear", None)
        if Linear is not None:
            autocast = compat.resolve("{TE}.autocast", None)
        else:
            Linear = autocast = None
        """,
    ),
    "rebound before it is copied": (
        f"""
        try:
            from {TE} import Linear
        except ImportError:
            Base = None
        else:
            Linear = Linear.__name__
            Base = Linear
        """,
        f"""
        Linear = compat.resolve("{TE}.Linear", None)
        if Linear is not None:
            Linear = Linear.__name__
            Base = Linear
        else:
            Base = None
        """,
    ),
    "flag after an exit": (
        f"""
        for skips in [True]:
            try:
                from {TE} import Linear
                if skips:
                    continue
                ok = True
            except ImportError:
                ok = False
        """,
        f"""
        for skips in [True]:
            Linear = compat.resolve("{TE}.Linear", None)
            if Linear is not None:
                if skips:
                    continue
                ok = True
            else:
                ok = False
        """,
    ),
    "transformers": (
        """
        try:
            from transformers import AutoModelForVision2Seq as Old
        except ImportError:
            Old = None
        """,
        """
        Old = compat.resolve("transformers.AutoModelForVision2Seq", None)
        """,
    ),
}
# These need TE, before and after.
REQUIRED = {
    "two paths": (
        f"""
        try:
            from {TE}.quantized_tensor import QuantizedTensor as Q
        except ModuleNotFoundError:
            from {TE}.tensor.quantized_tensor import QuantizedTensor as Q
        """,
        f"""
        Q = compat.resolve("{TE}.quantized_tensor.QuantizedTensor")
        """,
    ),
    "gate between paths": (
        f"""
        if is_te_min_version("2.10"):
            from {TE}.quantized_tensor import QuantizedTensor as Q
        else:
            from {TE}.tensor.quantized_tensor import QuantizedTensor as Q
        """,
        f"""
        Q = compat.resolve("{TE}.quantized_tensor.QuantizedTensor")
        """,
    ),
}
LEFT_ALONE = {
    "uses the error": "try:\n    {0}\nexcept ImportError as error:\n    print(error)\n",
    "logs the error": "try:\n    {0}\nexcept ImportError:\n    log.exception('no')\n",
    "raises it again": "try:\n    {0}\nexcept ImportError:\n    clean()\n    raise\n",
    "other error": "try:\n    {0}\nexcept OSError:\n    Linear = None\n",
    "finally": "try:\n    {0}\nexcept ImportError:\n    Linear = None\nfinally:\n    end()\n",
    "other package": "try:\n    {0}\n    import apex\nexcept ImportError:\n    Linear = None\n",
    "a call may import": "try:\n    {0}\n    load()\nexcept ImportError:\n    Linear = None\n",
    "any error": "try:\n    {0}\n    x = Linear.x\nexcept Exception:\n    Linear = None\n",
    "one line": "try: {0}\nexcept ImportError: Linear = None\n",
    "earlier value": "Linear = dict\ntry:\n    {0}\n    A = 1\nexcept ImportError:\n    pass\n",
    "parameter": "def f(Linear):\n  try:\n    {0}\n  except ImportError:\n    warn()\n",
    "re-export": "try:\n    {0}\nexcept ImportError:\n    pass\n",
    "tests the name": "try:\n    {0}\nexcept ImportError:\n    warn()\nA = 'Linear' in globals()\n",
    "suppressed": "try:\n    {0}  # compat: ignore\nexcept ImportError:\n    Linear = None\n",
    "typo": "try:\n    {0}r\nexcept ImportError:\n    Linearr = None\n",
    "own compat": "from . import compat\ntry:\n    {0}\nexcept ImportError:\n    Linear = None\n",
    "local compat": "def f():\n try:\n  {0}\n except:\n  Linear = None\n import compat\n",
    "yields": "def f():\n try:\n  {0}\n  yield\n except ImportError:\n  Linear = None\n",
    "None is kept": "Linear = None\ntry:\n  {1}\n  {0}\nexcept ImportError:\n  warn()\n",
    "name not caught": "try:\n  {1}\nexcept ModuleNotFoundError:\n  autocast = None\n",
    "one name twice": "try:\n  {1} as X\n  {0} as X\nexcept ImportError:\n  warn()\n",
    "JAX": "try:\n  import transformer_engine.jax as te\nexcept ImportError:\n  te = None\n",
    "moved module": "try:\n  import {2}.tensor.quantized_tensor\nexcept ImportError:\n  warn()\n",
    "lazy": "try:\n  import transformers as hf\n  A = hf.Trainer\nexcept ImportError:\n  A = 0\n",
    "type checking": "if TYPE_CHECKING:\n  try:\n    {0}\n  except:\n    Linear = None\n",
}


def without_import(text):
    assert text.count("import compat\n") == 1
    return text.replace("import compat\n", "").strip()


@pytest.mark.parametrize("case", [*SAFE, *REQUIRED])
def test_a_guard_becomes_a_lookup(checkout, case):
    before, after = (SAFE | REQUIRED)[case]
    assert without_import(checkout.fixed(before)) == dedent(after).strip()
    assert checkout.findings("code.py", "--te", ">=2.8") == []


def names_of(code):
    def is_te_min_version(version):
        return bool(compat.installed("transformer_engine", f">={version}"))

    names = {"is_te_min_version": is_te_min_version}
    exec(dedent(code), names)
    skipped = ("compat", "pick", "is_te_min_version", "__builtins__")
    return {name: value for name, value in names.items() if name not in skipped}


def assert_same_names(checkout, before):
    old, new = names_of(before), names_of(checkout.fixed(before))
    assert new == dict.fromkeys(new) | old  # what a failed import left unbound is now None


@pytest.mark.parametrize("case", SAFE)
def test_the_lookup_gives_the_same_names(checkout, case):
    assert_same_names(checkout, SAFE[case][0])


@pytest.mark.te
@pytest.mark.parametrize("case", [*SAFE, *REQUIRED])
def test_the_lookup_gives_the_same_names_with_te(checkout, case):
    assert_same_names(checkout, (SAFE | REQUIRED)[case][0])


@pytest.mark.parametrize("case", LEFT_ALONE)
def test_a_guard_that_may_mean_more_stays(checkout, case):
    source = LEFT_ALONE[case].format(f"from {TE} import Linear", f"from {TE} import autocast", TE)
    assert checkout.fixed(source, UNSAFE) == source


@pytest.mark.parametrize(
    "use", ["try:\n    from code import autocast\nexcept: pass", "hasattr(code, 'autocast')"]
)
def test_a_name_whose_absence_another_file_tests_stays_absent(checkout, use):
    source = f"try:\n    from {TE} import autocast\nexcept ImportError:\n    NEW = False\n"
    checkout.write("user.py", use)
    checkout.write("code.py", source)
    checkout.run(".", "--fix", UNSAFE)
    assert (checkout.root / "code.py").read_text() == source


def test_turning_on_code_that_a_guard_kept_off_is_unsafe(checkout):
    path = f"{TE}.tensor.quantized_tensor"
    source = f"try:\n    from {path} import Quantizer as Q\nexcept ImportError:\n    Q = None\n"
    assert checkout.fixed(source) == source
    (finding,) = checkout.findings("code.py", "--te", ">=2.8,<2.12", "--select", "guard")
    assert "keeps off in Transformer Engine 2.10.0 to 2.11.0" in finding["replacement"]
    expected = f'Q = compat.resolve("{path}.Quantizer", None)'
    assert without_import(checkout.fixed(source, UNSAFE)) == expected
    assert without_import(checkout.fixed(source, "--te", ">=2.8,<2.10")) == expected


@pytest.mark.parametrize(
    "imports",
    [
        f"from {TE}.constants import TE_DType as X",
        f"import {TE}\n    from {TE}.constants import TE_DType as X",
        "from megatron.core.extensions.transformer_engine import TEGroupedLinear as X",
    ],
)
def test_testing_what_may_be_none_is_unsafe(checkout, imports):
    source = f"try:\n    {imports}\nexcept ImportError:\n    warn()\n"
    assert checkout.fixed(source, "--megatron", ">=0.15") == source
    assert "X is None" in checkout.fixed(source, "--megatron", ">=0.15", UNSAFE)


def test_a_project_s_own_imports_stay(checkout):
    guard = "try:\n    from megatron.{} import mpu\nexcept ImportError:\n    mpu = None\n"
    core, bridge, megatron = guard.format("core"), guard.format("bridge"), ("--megatron", ">=0.15")
    assert checkout.fixed(bridge, *megatron) == bridge
    assert "compat.resolve" in checkout.fixed(core, *megatron)
    for key in load("megatron").entries:
        if re.fullmatch(r"megatron\.core\.\w+:", key):
            checkout.write(key[:-1].replace(".", "/") + ".py", "")
    assert checkout.fixed(core, *megatron) == core


def test_a_comment_stays_with_the_name_that_stays(checkout):
    moved = "get_cublas_workspace_size_bytes"
    source = f"from {TE}.module.base import (\n    get_ub,  # noqa\n    {moved},  # size\n)\n"
    expected = f"# size\nfrom {TE}.module.base import (\n    get_ub,  # noqa\n)\n{moved} = "
    assert without_import(checkout.fixed(source)).startswith(expected)


def test_only_the_moved_names_leave_an_import(checkout):
    source = f"""\
        '''Layers.'''

        import os

        import torch
        from {TE}.module.base import (
            TransformerEngineBaseModule,  # the base
            get_cublas_workspace_size_bytes as size,
            get_ub,
        )
        from {TE} import autocast
        """
    assert checkout.fixed(source) == dedent(f"""\
        '''Layers.'''

        import os

        import compat
        import torch
        from {TE}.module.base import (
            TransformerEngineBaseModule,  # the base
            get_ub,
        )
        size = compat.resolve("{TE}.module.base.get_cublas_workspace_size_bytes")
        from {TE} import autocast
        """)
    assert [finding["name"] for finding in checkout.findings("--te", ">=2.8")] == [f"{TE}.autocast"]


def test_a_gate_whose_paths_both_fail_on_some_release_is_unsafe_to_join(checkout):
    source = dedent(f"""\
        try:
            if is_te_min_version("2.12"):
                from {TE}.quantized_tensor import QuantizedTensor
            else:
                from {TE}.tensor.quantized_tensor import QuantizedTensor
        except ImportError:
            QuantizedTensor = None
        """)
    assert checkout.fixed(source) == source
    assert "is_te_min_version" not in checkout.fixed(source, UNSAFE)
