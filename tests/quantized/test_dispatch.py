"""Who takes a quantized weight or a recipe, beyond what `grouped_gemm/test_installs` shows."""

import pytest
import torch
from packaging.version import Version

import compat
from compat._backends.grouped_gemm import dispatch
from compat._backends.problem import Problem
from compat._environment.report import Gpu, TransformerEngine
from compat._registry import capabilities
from tests.grouped_gemm.conftest import careless_matmul, careless_wgrad
from tests.real_installs import B200, H100, MI355X

GPT_OSS, QWEN = (8192, 32, 2880, 5760), (8192, 128, 2048, 1536)


@pytest.fixture
def explain(monkeypatch):
    pytest.importorskip("triton")

    def on(gpu, shape, te="2.21.0", backend="auto", dtype=torch.bfloat16, **precision):
        build = TransformerEngine("ready", Version(te), gpu.vendor)
        monkeypatch.setattr(capabilities, "load_te", lambda: build)
        monkeypatch.setattr(capabilities, "resolve", lambda name, *_: lambda: (True, ""))
        return dispatch.explain(Problem(gpu, dtype, *shape, **precision), backend)

    return on


def test_our_kernels_take_every_format_on_a_gpu_without_fp8(explain, format):
    assert explain(Gpu("A100", "sm_80", "cuda"), GPT_OSS, format=format).backend == "triton"


@pytest.mark.parametrize("te", ["2.14.0", "2.14.1", "2.15.0"])
@pytest.mark.parametrize("way", ["format", "recipe"])
def test_the_offset_fault_spares_the_call_with_a_scale_pointer_for_each_expert(explain, te, way):
    assert explain(B200, GPT_OSS, te, **{way: "mxfp8"}).obstacles["cublaslt"] == ()
    assert explain(B200, GPT_OSS, te, recipe="mxfp8").backend == "cublaslt"


@pytest.mark.parametrize(
    ("shape", "te", "recipe"),
    [
        (QWEN, "2.14.1", "mxfp8"),
        (GPT_OSS, "2.13.0", "mxfp8"),
        (GPT_OSS, "2.16.0", "mxfp8"),
        (GPT_OSS, "2.14.1", "nvfp4"),
    ],
)
def test_the_offset_fault_stops_nothing_else(explain, shape, te, recipe):
    assert explain(B200, shape, te, recipe=recipe).backend == "cublaslt"


def test_nvfp4_stays_away_from_releases_that_leave_its_scales_unswizzled(explain):
    assert "unswizzled" in explain(B200, QWEN, "2.9.0", format="nvfp4").obstacles["cublaslt"][0]
    assert explain(B200, QWEN, "2.10.0", recipe="nvfp4").backend == "cublaslt"
    assert explain(B200, QWEN, dtype=torch.float16, recipe="nvfp4").backend is None


def test_a_recipe_needs_its_hardware(explain):
    assert "sm_100 or later" in str(explain(H100, QWEN, recipe="mxfp8"))


def test_the_offset_fault_is_nvidias_alone(explain, monkeypatch):
    monkeypatch.setenv("NVTE_ROCM_ENABLE_MXFP8", "1")
    assert explain(MI355X, GPT_OSS, "2.14.0", recipe="mxfp8").backend == "hipblaslt"


def test_a_registered_backend_is_never_given_one():
    operands = torch.ones(2, 4), compat.quantize(torch.ones(1, 4, 4), "fp8"), torch.tensor([2])
    with compat.register_backend("theirs", careless_matmul, careless_wgrad, prefer=True):
        assert compat.explain_grouped_mm(*operands).backend == "torch"
        with pytest.raises(compat.Error, match="theirs: it takes no quantized weight"):
            compat.grouped_mm(*operands, backend="theirs")


@pytest.mark.parametrize(
    ("recipe", "message"),
    [("mxfp8", "an instance"), (type("DelayedScaling", (), {})(), "Pass Float8CurrentScaling")],
)
def test_what_is_no_recipe_for_a_function(recipe, message):
    with pytest.raises(compat.Error, match=message):
        compat.grouped_mm(torch.ones(2, 4), torch.ones(1, 4, 4), torch.tensor([2]), recipe=recipe)
