"""What `auto` picks and why, at the edges of its rules. Real installs are in `test_installs`."""

from dataclasses import replace

import pytest
import torch
from packaging.version import Version

import compat
from compat._backends.grouped_gemm import dispatch
from compat._backends.problem import Problem
from compat._environment.report import Blas, Gpu, TransformerEngine
from compat._registry import capabilities
from compat._selftest.cases.grouped_gemm import Runner, assert_conforms
from tests.grouped_gemm.conftest import careless_matmul, careless_wgrad
from tests.real_installs import B200, H100, MI355X

QWEN, MIXTRAL = (65536, 128, 2048, 1536), (65536, 8, 4096, 28672)
DEEPSEEK = (8192, 8, 7168, 4096)
CPU = Runner("auto", "cpu", torch.float32)


@pytest.fixture
def explain(monkeypatch):
    pytest.importorskip("triton.tools.ragged_tma")

    def on(gpu, shape, te="2.21.0", cublas="13.1", dtype=torch.bfloat16, backend="auto"):
        if isinstance(te, str):
            te = TransformerEngine("ready", Version(te), gpu.vendor)
        monkeypatch.setattr(capabilities, "load_te", lambda: te)
        monkeypatch.setattr(capabilities, "resolve", lambda name: object())
        monkeypatch.setattr(capabilities, "find_blas", lambda: Blas("cuBLASLt", Version(cublas)))
        return dispatch.explain(Problem(gpu, dtype, *shape), backend)

    return on


@pytest.mark.parametrize(
    ("gpu", "shape", "backend"),
    [
        (H100, MIXTRAL, "cublaslt"),
        (H100, (64, *MIXTRAL[1:]), "triton"),
        (H100, (524288, 2, 1024, 1024), "cublaslt"),
        (Gpu("A100", "sm_80", "cuda"), QWEN, "triton"),
        (Gpu("V100", "sm_70", "cuda"), QWEN, "cublaslt"),
        (MI355X, MIXTRAL, "triton"),
    ],
)
def test_autos_choice(explain, gpu, shape, backend):
    assert explain(gpu, shape).backend == backend


def test_without_a_working_te_auto_goes_on_and_says_why(explain):
    broken = TransformerEngine("broken", problem="It lacks cuDNN", remedy="pip install cudnn")
    explanation = explain(H100, MIXTRAL, te=broken)
    assert explanation.backend == "triton"
    assert "cublaslt: Transformer Engine is broken. It lacks cuDNN" in str(explanation)
    assert "pip install cudnn" in str(explanation)


@pytest.mark.parametrize(
    ("gpu", "te", "cublas", "obstacle"),
    [
        (H100, "2.21.0", "13.1", "needs cuBLAS 13.4 on sm_90, and 13.1 is loaded"),
        (H100, "2.15.0", "13.4", "before 2.16"),
        (H100, "2.16.0.dev0+abc", "13.4", "can hang on Hopper"),
        (H100, "2.16.0.dev0+abc", "13.8.1", None),
        (H100, "2.18.0", "13.4", None),
        (B200, "2.14.1", "13.2", "needs cuBLAS 13.3"),
        (Gpu("RTX 5090", "sm_120", "cuda"), "2.21.0", "13.6", "no grouped kernel for sm_120"),
        (MI355X, "2.17.0", "13.6", "needs an NVIDIA GPU"),
    ],
)
def test_the_native_grouped_call(explain, gpu, te, cublas, obstacle):
    explanation = explain(gpu, MIXTRAL, te, cublas)
    obstacles = explanation.obstacles["cublaslt_grouped"]
    assert obstacle in obstacles[0] if obstacle else obstacles == ()
    assert explanation.backend != "cublaslt_grouped"


def test_overrides_reach_the_backends(explain):
    with compat.override(grouped_gemm=False):
        assert explain(H100, MIXTRAL).backend == "triton"
    with compat.override(grouped_gemm=True, native_grouped_gemm=True):
        assert explain(MI355X, DEEPSEEK).obstacles["hipblaslt"] == ()
        assert explain(H100, MIXTRAL).obstacles["cublaslt_grouped"] == ()


def test_an_override_replaces_a_choice_already_made(explain, monkeypatch):
    explain(H100, MIXTRAL)
    problem = Problem(H100, torch.bfloat16, *MIXTRAL)
    with compat.override():
        chosen = [dispatch.choose(problem, "auto").name]
        with compat.override(grouped_gemm=False):
            chosen.append(dispatch.choose(problem, "auto").name)
        chosen.append(dispatch.choose(problem, "auto").name)
    assert chosen == ["cublaslt", "triton", "cublaslt"]


def test_float32_is_not_rounded_unasked(explain):
    on_h100 = explain(H100, MIXTRAL, dtype=torch.float32)
    assert (on_h100.backend, "TF32" in on_h100.obstacles["cublaslt"][0]) == ("torch", True)


def test_auto_never_syncs_during_a_capture(explain, monkeypatch):
    monkeypatch.setattr(dispatch, "_is_capturing", lambda: True)
    assert explain(H100, MIXTRAL).backend == "triton"
    assert explain(H100, MIXTRAL, dtype=torch.float32).backend == "triton"
    assert explain(H100, MIXTRAL, dtype=torch.float64).backend is None


def test_a_forced_backend_that_cannot_run_raises_and_shows_one_that_can():
    with pytest.raises(
        RuntimeError, match=r"(?s)cublaslt: it needs an NVIDIA GPU.*torch: could run"
    ):
        replace(CPU, backend="cublaslt")(*CPU.operands([3]))


def test_the_argument_beats_the_environment_which_beats_auto(monkeypatch):
    operands = CPU.operands([3])[:3]
    monkeypatch.setenv("COMPAT_GROUPED_GEMM", "hipblaslt")
    with pytest.raises(RuntimeError, match="backend='hipblaslt'"):
        compat.grouped_mm(*operands)
    assert compat.explain_grouped_mm(*operands, backend="torch").backend == "torch"
    monkeypatch.setenv("COMPAT_GROUPED_GEMM", "fast")
    with pytest.raises(ValueError, match="COMPAT_GROUPED_GEMM='fast'"):
        compat.grouped_mm(*operands)
    monkeypatch.setenv("COMPAT_GROUPED_GEMM", "")
    assert compat.explain_grouped_mm(*operands).backend == "torch"


def test_a_preferred_backend_runs_where_it_can_until_it_is_removed():
    def obstacles(problem):
        return [] if problem.k % 16 == 0 else ["K must be a multiple of 16"]

    fitting, odd = CPU.operands([3, 5], k=32), CPU.operands([3, 5], k=30)
    with compat.register_backend(
        "ours", careless_matmul, careless_wgrad, obstacles=obstacles, prefer=True
    ) as handle:
        assert compat.explain_grouped_mm(*fitting[:3]).backend == "ours"
        declined = compat.explain_grouped_mm(*odd[:3])
        assert declined.backend == "torch"
        assert declined.obstacles["ours"] == ("K must be a multiple of 16",)
        assert_conforms(replace(CPU, backend="ours"), *fitting)
        assert_conforms(CPU, *odd)
    handle.undo()
    assert "ours" not in compat.explain_grouped_mm(*fitting[:3]).obstacles


def test_a_registered_backends_wrong_result_is_caught():
    wrong = compat.register_backend("ours", lambda x, weight, offs: x, careless_wgrad)
    with wrong, pytest.raises(ValueError, match=r"'ours' must return \(\(3, 48\)"):
        replace(CPU, backend="ours")(*CPU.operands([3]))


@pytest.mark.parametrize("name", ["auto", "triton", "", None])
def test_a_taken_or_empty_name_is_refused(name):
    with pytest.raises(ValueError, match="cannot name a new backend"):
        compat.register_backend(name, careless_matmul, careless_wgrad)
