"""Names in strings, and patches. A line that must have a finding ends in its kind and releases."""

import pytest

CASES = {
    "import_module": """
        import importlib
        ROOT = "transformer_engine.pytorch"
        importlib.import_module(f"{ROOT}.quantization")  # import 2.8-2.8
        importlib.import_module(".quantization", package=ROOT)  # import 2.8-2.8
        importlib.import_module(name=ROOT).autocast  # attribute 2.8-2.8
        __import__("transformer_engine.pytorch.quantization")  # import 2.8-2.8
        importlib.import_module("....too_far", ROOT), importlib.import_module(f"{ROOT}.{other}")
    """,
    "safe_import, with the flag last": """
        from nemo.utils.import_utils import safe_import, safe_import_from
        te, HAVE_TE = safe_import("transformer_engine.pytorch")
        te.autocast  # attribute 2.8-2.8
        _, HAVE_NEW = safe_import_from("transformer_engine.pytorch", "autocast")
        if HAVE_NEW:
            te.quantized_model_init
            te.ops.GroupedLinear  # attribute 2.9-2.12
        if not safe_import("transformer_engine.pytorch.quantization")[1]:
            te.module.base.get_workspace
        safe_import_from("transformer_engine.pytorch", "Lineer")  # unsatisfied 2.8-2.21
        safe_import_from("transformers", "ModelOutput", fallback_module="transformers.utils")
        safe_import_from("transformers", chosen), safe_import("apex")
    """,
    "safe_import, with the flag first": """
        from nemo_automodel.shared.import_utils import safe_import_from, safe_import_te
        HAVE_TE, te = safe_import_te()
        def build():
            found, attention = safe_import_from("transformer_engine.pytorch", "DotProductAttention")
            attention(1, 2, return_max_logit=True)  # keyword 2.8-2.8
        def enter():
            te.pytorch.autocast  # attribute 2.8-2.8
    """,
    "safe_import, by the project's own definition": """
        def safe_import(module):
            try:
                return True, importlib.import_module(module)
            except ImportError:
                return False, None
        found, te = safe_import("transformer_engine.pytorch")
        te.autocast  # attribute 2.8-2.8
    """,
    "mock": """
        import pytest, transformer_engine.pytorch as te
        from unittest import mock
        from unittest.mock import patch
        @patch("transformer_engine.pytorch.module.base.get_workspace")  # attribute 2.10-2.21
        @patch("transformer_engine.pytorch.quantization.autocast")  # import 2.8-2.8
        @patch("transformer_engine.pytorch.Linear.forward")
        @patch("transformer_engine.pytorch.module.base.open")
        @patch("transformer_engine.pytorch.module.base.torch.cuda.anything")
        def test(monkeypatch, mocker):
            mock.patch.object(te, "autocast")  # attribute 2.8-2.8
            mocker.patch("transformer_engine.pytorch.autocast")  # attribute 2.8-2.8
            monkeypatch.setattr(te, "autocast", "text")  # attribute 2.8-2.8
            monkeypatch.setattr("transformer_engine.pytorch.autocast", 1)  # attribute 2.8-2.8
            monkeypatch.setattr(te, "ours", 1, raising=False)
            patch("transformer_engine.pytorch.also_ours", create=True)
            te.ours, te.also_ours
        @patch("transformer_engine.pytorch.autocast")
        @pytest.mark.skipif(not hasattr(te, "quantized_model_init"), reason="old")
        def test_skipped(): ...
    """,
    "a patch of what is gone": """
        from transformer_engine.pytorch import fp8
        from transformer_engine.pytorch.module import base
        base.get_workspace = ours  # patch 2.10-2.21
        try:
            setattr(fp8.FP8GlobalStateManager, "FP8_ENABLED", True)  # patch 2.15-2.21
        except Exception:
            pass
    """,
    "a patch that adds a name, or puts one back": """
        import transformer_engine.pytorch as te
        from transformer_engine.pytorch.module import base
        te.brand_new = te.autocast = ours
        if is_te_min_version("2.10"):
            base.get_workspace = ours
        if not hasattr(te.fp8.FP8GlobalStateManager, "FP8_ENABLED"):
            te.fp8.FP8GlobalStateManager.FP8_ENABLED = False
    """,
}


@pytest.mark.parametrize("case", CASES)
def test_findings(checkout, case):
    checkout.assert_marked(CASES[case])


def test_what_another_file_patches_in_is_no_finding(checkout):
    head = "import transformer_engine.pytorch as te\n"
    checkout.write("use.py", f"{head}te.ours\nte.Linear(1, 2, ours=3)\nte.autocast")
    assert len(checkout.findings("--te", ">=2.8")) == 3
    checkout.write("patches.py", f"{head}def apply(): te.ours = te.Linear = te.autocast = ours")
    assert [finding["line"] for finding in checkout.findings("--te", ">=2.8")] == [4]


def test_a_name_that_upstream_binds_only_with_an_optional_package(checkout):
    source = """
        from transformers import trainer
        from transformers.trainer import PeftModel, is_sagemaker_mp_enabled
        from transformers.trainer import xm  # import 4.57.1-4.57.6
        def step():
            assert is_sagemaker_mp_enabled()
            from transformers.trainer import smp
        if hasattr(trainer, "NotebookProgressCallback"):
            trainer.NotebookProgressCallback
    """
    checkout.assert_marked(source, "--transformers", "<5")
    (finding,) = checkout.findings("--transformers", "<5")
    assert "xm exists only if is_torch_xla_available()" in finding["message"]


def test_members_that_a_class_body_does_not_show(checkout):
    source = """
        from megatron.core.telemetry.span_groups import MegatronSpanGroup
        from transformers import LlamaConfig
        from transformers.core_model_loading import WeightConverter
        MegatronSpanGroup.CHECKPOINT, WeightConverter.source_patterns
        LlamaConfig.validate  # attribute 5.0-5.3
    """
    checkout.assert_marked(source, "--transformers", ">=5,<5.28", "--megatron", "==0.21.0")


def test_names_that_upstream_binds_at_run_time(checkout):
    source = """
        from megatron.core.transformer.torch_norm import L2Norm
        from transformers.models.falcon_h1 import modeling_falcon_h1
        from transformers.models.gemma3.processing_gemma3 import Gemma3ProcessorKwargs
        modeling_falcon_h1.is_fast_path_available  # attribute 5.15-5.27.1
    """
    checkout.assert_marked(source, "--transformers", "<5.28", "--megatron", "==0.21.0")
