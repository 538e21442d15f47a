"""Fallbacks and version gates. Each line that must have a finding ends in its kind and releases."""

from textwrap import dedent

import pytest

HEAD = """
import contextlib, importlib.metadata, importlib.util, inspect
import pytest, transformers, transformer_engine, compat
import transformer_engine.pytorch as te
from packaging import version
from packaging.version import Version
from megatron.core.utils import get_te_version, is_te_min_version
"""
CASES = {
    "a fallback": """
        try:
            from transformer_engine.pytorch.quantized_tensor import QuantizedTensor
        except ImportError:
            from transformer_engine.pytorch.tensor.quantized_tensor import QuantizedTensor
        QuantizedTensor.dequantize
    """,
    "a fallback that fails too": """
        try:
            from transformer_engine.pytorch.quantized_tensor import QuantizedTensorStorage
        except ImportError:
            from transformer_engine.pytorch.tensor import QuantizedTensorStorage  # import 2.8-2.8
    """,
    "a handler for another error": """
        try:
            from transformer_engine.pytorch import autocast  # import 2.8-2.8
            te.module.base.get_workspace  # attribute 2.10-2.21
        except ModuleNotFoundError:
            pass
        try:
            te.autocast
        except AttributeError:
            te.fp8_autocast
        try:
            te.DotProductAttention(1, 2, return_max_logit=True)
        except (ValueError, TypeError):
            pass
        with contextlib.suppress(ImportError):
            from transformer_engine.pytorch import autocast
    """,
    "a guarded import that never works": """
        try:
            from transformer_engine.pytorch.attention import _SplitAlongDim  # unsatisfied 2.8-2.21
        except ImportError:
            pass
        importlib.util.find_spec("transformer_engine.pytorch.no_such_module")
    """,
    "a handler that raises is no fallback": """
        def step():
            try:
                te.quantized_model_init  # attribute 2.8-2.8
            except Exception:
                raise
        def optional_feature():
            try:
                te.autocast
            except AttributeError:
                raise ValueError("this feature needs TE 2.9")
        try:
            from transformer_engine.pytorch import autocast  # import 2.8-2.8
        except ImportError as error:
            raise RuntimeError("upgrade") from error
    """,
    "a plain constant may be changed": """
        USE_FP8 = False
        class Model:
            def __init__(self):
                self.fp8 = False
                self.configure()
                if self.fp8: te.autocast  # attribute 2.8-2.8
        def run(steps):
            if USE_FP8: te.autocast  # attribute 2.8-2.8
            previous = None
            for step in steps:
                if previous: te.autocast  # attribute 2.8-2.8
                previous, _ = step()
    """,
    "gates that a class holds": """
        class Base:
            IS_NEW = is_te_min_version("2.9")
            @property
            def is_newer(self):
                return is_te_min_version("2.13")
        class Derived(Base):
            def forward(self):
                if self.IS_NEW: te.autocast
                if self.is_newer: te.ops.GroupedLinear
                if Base.IS_NEW: te.ops.GroupedLinear  # gate 2.9-2.12
    """,
    "other libraries' gates": """
        from accelerate.utils import compare_versions
        from transformers.utils import check_min_version
        def has(name):
            return hasattr(te, name)
        if has("autocast"): te.autocast
        if callable(getattr(te, "autocast", None)): te.autocast
        if compare_versions("transformers", ">=", "5.4"): transformers.image_processing_backends
        if tuple(map(int, transformer_engine.__version__.split(".")[:2])) >= (2, 9):
            te.ops.GroupedLinear  # gate 2.9-2.12
        def test():
            pytest.importorskip("transformer_engine", minversion="2.9")
            te.autocast
        check_min_version("5.4.0")
        transformers.image_processing_backends
    """,
    "a gate is not to blame for a typo, nor is every use of a version one": """
        if exists(f"/cache/{transformer_engine.__version__}"):
            te.autocast  # attribute 2.8-2.8
        importlib.util.find_spec("transformer_engine").origin
        if is_te_min_version("2.9"):
            te.Linear(1, 2, bais=True)  # keyword 2.9-2.21
    """,
    "a try does not guard what a function does later": """
        try:
            def later():
                return te.autocast  # attribute 2.8-2.8
        except Exception:
            pass
    """,
    "flags and placeholders": """
        try:
            from transformer_engine.pytorch import autocast
            HAVE_NEW = True
        except ImportError:
            autocast, HAVE_NEW = None, False
        def f():
            if HAVE_NEW:
                te.quantized_model_init
                te.ops.GroupedLinear  # attribute 2.9-2.12
            if autocast is not None:
                te.quantized_model_init
            return te.quantized_model_init if autocast else te.fp8_model_init
    """,
    "a gate that lets too much through": """
        if is_te_min_version("2.9.0"):
            from transformer_engine.pytorch.quantized_tensor import Quantizer  # gate 2.9-2.9
        options = {}
        if is_te_min_version("2.5.0"):
            options["retain_pinned_cpu_buffers"] = True  # gate 2.8-2.9
        te.get_cpu_offload_context(**options)
        if is_te_min_version("2.10"):
            pass
        else:
            te.autocast  # gate 2.8-2.8
        te.autocast  # attribute 2.8-2.8
    """,
    "a gate that is right, or stricter than needed": """
        if is_te_min_version("2.9.0.dev0"):
            te.autocast
        if is_te_min_version("2.15"):
            te.autocast
        if is_te_min_version("2.8.0", check_equality=False):
            te.autocast
        if not is_te_min_version("2.0"):
            from transformer_engine.pytorch import only_in_1_x
    """,
    "ways to compare": """
        if get_te_version() >= Version("2.9"): te.autocast
        if Version("2.9") <= Version(transformer_engine.__version__) < Version("3"): te.autocast
        if version.parse(importlib.metadata.version("transformer-engine")).minor > 8: te.autocast
        if get_te_version().release[:2] >= (2, 9): te.autocast
        if compat.probe().te.version >= Version("2.9"): te.autocast
        major, minor = transformers.__version__.split(".")[:2]
        if int(minor) >= 4: transformers.image_processing_backends
        if transformers.__version__.startswith("4."): transformers.AutoModelForVision2Seq
        if transformer_engine.__version__ < "2.9":  # text: "2.10" sorts before "2.9"
            te.module.base.get_workspace  # gate 2.10-2.21
    """,
    "ways to leave": """
        def returns():
            if not is_te_min_version("2.9"):
                return None
            te.autocast
            te.ops.GroupedLinear  # gate 2.9-2.12
        def asserts():
            assert is_te_min_version("2.9"), "too old"
            te.autocast
        def loops():
            for _ in range(2):
                if not is_te_min_version("2.9"):
                    continue
                te.autocast
            te.autocast  # attribute 2.8-2.8
        def operators():
            is_te_min_version("2.9") and te.autocast
            not is_te_min_version("2.9") or te.autocast
    """,
    "a gate that cannot be evaluated is trusted": """
        if our_own_parser(transformer_engine.__version__) > 208:
            te.autocast
            IS_NEW = True
        else:
            IS_NEW = False
        if IS_NEW:
            te.autocast
        te.autocast  # attribute 2.8-2.8
    """,
    "asking for the name": """
        if hasattr(te, "autocast"): te.autocast
        if getattr(te, "autocast", None) is not None: te.quantized_model_init
        if hasattr(getattr(te, "autocast", None), "__call__"): te.autocast
        if importlib.util.find_spec("transformer_engine.pytorch.quantization"): te.autocast
        if "return_max_logit" in inspect.signature(te.DotProductAttention.__init__).parameters:
            te.DotProductAttention(1, 2, return_max_logit=True)
        if compat.accepts("DotProductAttention", "return_max_logit"):
            te.DotProductAttention(1, 2, return_max_logit=True)
        if compat.supports("native_grouped_gemm"):
            te.cpp_extensions.gemm.general_grouped_gemm_for_grouped_tensor
        if isinstance(getattr(te, "QuantizedTensor", None), type): te.autocast
        if hasattr(te, "Linear"): te.autocast  # attribute 2.8-2.8
    """,
    "the project's own gates and helpers": """
        def te_at_least(least):
            return Version(transformer_engine.__version__) >= Version(least)
        def has_autocast():
            try:
                from transformer_engine.pytorch import autocast
            except ImportError:
                return False
            return True
        def require_new():
            if not te_at_least("2.9"):
                raise RuntimeError
        def _guarded_by_its_caller():
            return te.autocast
        def _unguarded():
            return te.autocast  # attribute 2.8-2.8
        def run():
            _unguarded()
            if te_at_least("2.9"): _guarded_by_its_caller()
            if has_autocast(): te.autocast
            if te_at_least("2.10"): te.ops.GroupedLinear  # gate 2.10-2.12
            require_new()
            te.autocast
    """,
    "a constructor guards its methods": """
        class Fused:
            def __init__(self):
                if not is_te_min_version("2.9"):
                    raise RuntimeError
                self.is_newer = is_te_min_version("2.13")
            def forward(self):
                te.autocast
                if self.is_newer:
                    te.ops.GroupedLinear
    """,
    "an option that is refused once is trusted afterwards": """
        def forward(splits, other):
            if splits:
                assert is_te_min_version("2.10")
            if splits:
                te.DotProductAttention(1, 2)(1, 2, 3, num_splits=splits)
            if other:
                te.ops.GroupedLinear  # attribute 2.8-2.12
            te.autocast  # attribute 2.8-2.8
    """,
    "a test that an earlier branch has taken on old releases": """
        def forward(self, mode, other):
            if mode == "fp8" and not is_te_min_version("2.9"):
                te.fp8_autocast
            elif other and mode == "fp8":
                te.autocast
            elif other:
                te.autocast  # gate 2.8-2.8
            elif mode == "fp8":
                te.autocast
            if mode == "fp8":
                te.autocast  # attribute 2.8-2.8
        def backward(self, other):
            if self.fp8 and other and not is_te_min_version("2.9"):
                return te.fp8_autocast
            if self.fp8:
                te.autocast  # gate 2.8-2.8
            if self.fp8 and other:
                te.autocast
            self.fp8 = other
            if self.fp8 and other:
                te.autocast  # gate 2.8-2.8
    """,
    "an option that is refused does not excuse another": """
        def forward(self, config, other):
            if not is_te_min_version("2.9"):
                raise RuntimeError
            if other is None:
                raise ValueError
            self.is_fused = config.fuser
            if config.fuser:
                assert is_te_min_version("2.13")
            if self.is_fused:
                te.ops.GroupedLinear
            if config.recompute and is_te_min_version("2.12"):
                te.ops.GroupedLinear  # gate 2.12-2.12
            if other:
                te.module.base.get_workspace  # gate 2.10-2.21
    """,
    "gates in loops and cases": """
        while pending and is_te_min_version("2.9"):
            te.autocast
            te.ops.GroupedLinear  # gate 2.9-2.12
        match mode:
            case "new" if is_te_min_version("2.9"):
                te.autocast
            case "any":
                te.autocast  # attribute 2.8-2.8
            case _ if not is_te_min_version("2.9"):
                pass
            case _:
                te.autocast
        te.autocast  # attribute 2.8-2.8
    """,
    "ways to ask a signature": """
        parameters = inspect.signature(te.DotProductAttention).parameters
        def takes_it():
            try:
                found = inspect.signature(te.DotProductAttention).parameters.get("return_max_logit")
            except ValueError:
                return False
            return found is not None and found.kind != found.POSITIONAL_ONLY
        if takes_it() or {"return_max_logit", "softmax_scale"}.issubset(parameters):
            te.DotProductAttention(1, 2, return_max_logit=True)
        if our_own_probe(te.DotProductAttention, "return_max_logit"):
            te.DotProductAttention(1, 2, return_max_logit=True)
        if parameters.get("softmax_scale"):
            te.DotProductAttention(1, 2, return_max_logit=True)  # keyword 2.8-2.8
    """,
    "installed is a gate": """
        if compat.installed("transformer_engine", ">=2.9"): te.autocast
        if compat.installed("transformer-engine", specifier=">=2.9,<3"):
            te.ops.GroupedLinear  # gate 2.9-2.12
        if not compat.installed("transformers", "<5.4"): transformers.image_processing_backends
        if compat.installed("transformer_engine"): te.autocast  # attribute 2.8-2.8
        if compat.installed("torch", ">=2.9"): te.autocast  # attribute 2.8-2.8
        if compat.installed("transformer_engine", wanted): te.autocast
    """,
    "resolve with a default is a guard": """
        autocast = compat.resolve("transformer_engine.pytorch.autocast", None)
        HAVE_AUTOCAST = autocast is not None
        variable = compat.resolve("transformer_engine.pytorch.module.base._cublas_workspace", None)
        def run():
            if HAVE_AUTOCAST:
                te.quantized_model_init
                te.ops.GroupedLinear  # attribute 2.9-2.12
            else:
                te.module.base.get_workspace
            te.quantized_model_init if autocast is not None else te.module.base.get_workspace
            te.module.base.get_workspace if variable is not None else te.autocast
        compat.resolve("transformer_engine", None).pytorch.autocast  # attribute 2.8-2.8
    """,
    "a table of private functions that a loop tries": """
        def _new():
            from transformer_engine.pytorch import autocast
        def _other_error():
            te.autocast  # attribute 2.8-2.8
        def public():
            from transformer_engine.pytorch import autocast  # import 2.8-2.8
        for name, patch in {"a": _new, "b": _other_error, "c": public}.items():
            try:
                patch()
            except ImportError:
                pass
    """,
    "tests that skip": """
        needs_new = pytest.mark.skipif(not is_te_min_version("2.9"), reason="old")
        @needs_new
        class TestNew:
            def test(self): te.autocast
        def test_skips():
            pytest.importorskip("transformer_engine.pytorch.quantization")
            te.autocast
        def _worker():
            te.autocast
        @needs_new
        def test_spawns():
            spawn(_worker)
        def test_raises():
            with pytest.raises(ImportError):
                from transformer_engine.pytorch import no_such_name
            with pytest.raises(AttributeError):
                te.autocast
        if not is_te_min_version("2.9"):
            pytest.skip(allow_module_level=True)
        te.autocast
    """,
}


@pytest.mark.parametrize("case", CASES)
def test_findings(checkout, case):
    checkout.assert_marked(HEAD + dedent(CASES[case]))


def test_the_gates_line_is_named(checkout):
    checkout.write("code.py", HEAD + 'if is_te_min_version("2.5"):\n    te.autocast')
    (finding,) = checkout.findings("--te", ">=2.8")
    assert "2.8.0, which the gate on line 8 lets through" in finding["message"]


def test_flags_and_aliases_from_other_files(checkout):
    checkout.write(
        "ours/core/te.py",
        """
        import transformer_engine.pytorch as te
        from ..circle import anything
        try:
            from transformer_engine.pytorch import autocast
            HAVE_NEW = True
        except ImportError:
            HAVE_NEW = False
        """,
    )
    checkout.write(
        "ours/circle.py", "import transformers\nfrom .core.te import HAVE_NEW as anything"
    )
    checkout.write("ours/api.py", "from .core.te import HAVE_NEW\nHAVE_FEATURE = HAVE_NEW")
    source = """
        from ours.api import HAVE_FEATURE
        from ours.core.te import te
        if HAVE_FEATURE:
            te.autocast
        te.autocast  # attribute 2.8-2.8
    """
    checkout.assert_marked(source)


@pytest.mark.parametrize(
    "source",
    [
        "from ours import shim\nshim.te.autocast",
        "import ours.shim\ndef f(): ours.shim.te.autocast",
        "from ours import te\nte.autocast",
        "from ours.everything import te\nte.autocast",
        "from ours.shim import Base\nBase(1, 2, return_max_logit=True)",
    ],
)
def test_a_file_that_never_names_upstream(checkout, source):
    shim = "import transformer_engine.pytorch as te\nclass Base(te.DotProductAttention): ..."
    checkout.write("src/ours/shim.py", shim)
    checkout.write("src/ours/__init__.py", "from .shim import te")
    checkout.write("src/ours/everything.py", "from .shim import *")
    checkout.write("tests/code.py", source)
    (finding,) = checkout.findings("tests", "--te", ">=2.8")
    assert (finding["line"], finding["releases"]) == (2, ["2.8.0"])
