"""What dispatch chooses on descriptions of real installs, with no GPU present."""

from typing import NamedTuple

import pytest
import torch
from packaging.specifiers import SpecifierSet
from packaging.version import Version

import compat
from compat._backends.grouped_gemm import dispatch
from compat._backends.kernels import launch
from compat._backends.lora import gemm
from compat._backends.problem import Problem
from compat._environment.packages import load_package
from compat._environment.report import Blas, Gpu, Package, TransformerEngine
from compat._registry import capabilities, faults, kernel_support
from compat._registry import precision as formats
from compat._registry.capability_table import CAPABILITIES
from tests.real_installs import B200, B300, H100, MI300X, MI355X, RTX5090, RUBIN, SOFTWARE

pytest.importorskip("triton.tools.ragged_tma")

QWEN, GPT_OSS = (65536, 128, 2048, 1536), (8192, 32, 2880, 5760)
MIXTRAL, DEEPSEEK = (65536, 8, 4096, 28672), (8192, 8, 7168, 4096)
UNALIGNED = (32768, 32, 2047, 1531)

CURRENT, BLOCK = "fp8_current_scaling", "fp8_block_scaling"
RECIPES = (CURRENT, BLOCK, "mxfp8", "nvfp4", "mxfp4")
NATIVE, GRAPHED = "native_grouped_gemm", "delay_wgrad_cuda_graphs"
EVERYWHERE = {
    *("fp8", CURRENT, "quantized_weights", "grouped_linear", "grouped_gemm"),
    *("delay_wgrad_compute", "delay_wgrad_hooks", "cuda_graphs"),
}


class Install(NamedTuple):
    software: str
    gpu: Gpu
    also_supports: set[str]
    plain: str = "triton"  # for BF16; torch has a grouped kernel for B200 from 2.9, and AMD none
    faulty: str | None = None  # the format that BLAS gets wrong

    @property
    def blas(self):
        return {"cuda": "cublaslt", "rocm": "hipblaslt"}[self.gpu.vendor]


INSTALLS = [
    Install("v26.2", MI300X, set()),
    Install("v26.2", MI355X, {"mxfp8"}),
    Install("v26.3", MI300X, {GRAPHED}),
    Install("v26.3", MI355X, {GRAPHED, "mxfp8"}),
    Install("v26.7", MI300X, {GRAPHED, BLOCK, "nvfp4"}),
    Install("v26.7", MI355X, {GRAPHED, BLOCK, "nvfp4", "mxfp8", "mxfp4"}),
    Install("v26.8", MI300X, {GRAPHED, BLOCK, "nvfp4"}),
    Install("v26.8", MI355X, {GRAPHED, BLOCK, "nvfp4", "mxfp8", "mxfp4"}),
    Install("te2.9", B200, {BLOCK, "mxfp8", "nvfp4"}, faulty="nvfp4"),
    Install("te2.14", B200, {GRAPHED, BLOCK, "mxfp8", "nvfp4", NATIVE}, "torch"),
    Install("te2.21-old-cublas", B200, {GRAPHED, BLOCK, "mxfp8", "nvfp4"}, "torch"),
    Install("te2.21", B200, {GRAPHED, BLOCK, "mxfp8", "nvfp4", NATIVE}, "torch"),
    Install("te2.21", H100, {GRAPHED, BLOCK, NATIVE}),
]


@pytest.fixture(params=INSTALLS, ids=lambda install: f"{install.software}-{install.gpu.name}")
def install(request, monkeypatch):
    """TE's checks say yes wherever the build can, so the GPU's limits have to come from us."""
    pose_as(SOFTWARE[request.param.software], request.param.gpu, monkeypatch)
    with compat.override():  # which forgets the choices made, on the way in and out
        yield request.param


def pose_as(software, gpu, monkeypatch):
    def resolve(name, *default):
        if name in software.lacks:
            raise compat.Unavailable(f"{name} is absent.")
        return lambda: (name not in software.refuses, "not on ROCm")

    def package(name):
        own = Package("ready", Version(software.torch), gpu.vendor)
        return own if name == "torch" else load_package(name)

    te = TransformerEngine("ready", Version(software.te), gpu.vendor)
    blas = Blas("cuBLASLt", Version(software.cublas)) if software.cublas else Blas("hipBLASLt")
    monkeypatch.setattr(capabilities, "load_te", lambda: te)
    monkeypatch.setattr(capabilities, "resolve", resolve)
    monkeypatch.setattr(capabilities, "accepts", lambda name, keyword: True)
    monkeypatch.setattr(capabilities, "find_blas", lambda: blas)
    monkeypatch.setattr(kernel_support, "load_package", package)
    for module in (capabilities, formats):
        monkeypatch.setattr(module, "current_gpu", lambda: gpu)
    monkeypatch.setattr(gemm, "torch_gpu", lambda index: gpu)
    monkeypatch.setenv("NVTE_ROCM_ENABLE_MXFP8", "1")


def explain(install, shape, dtype=torch.bfloat16, backend="auto", **precision):
    return dispatch.explain(Problem(install.gpu, dtype, *shape, **precision), backend)


def test_capabilities(install):
    assert set(filter(compat.supports, CAPABILITIES)) == EVERYWHERE | install.also_supports


def test_only_amds_mxfp8_needs_a_switch_and_takes_no_bias(install, monkeypatch):
    is_mi355x = install.gpu == MI355X
    assert any("no bias" in caveat for caveat in compat.supports("mxfp8").caveats) is is_mi355x
    monkeypatch.delenv("NVTE_ROCM_ENABLE_MXFP8")
    assert bool(compat.supports("mxfp8")) is (install.gpu == B200)
    assert ("NVTE_ROCM_ENABLE_MXFP8=1" in str(explain(install, QWEN, recipe="mxfp8"))) is is_mi355x


@pytest.mark.parametrize(("gpu", "fnuz"), [(MI300X, True), (MI355X, False), (B200, False)])
def test_the_fp8_variant_follows_the_current_gpu(monkeypatch, gpu, fnuz):
    monkeypatch.setattr(formats, "current_gpu", lambda: gpu)
    for kind in ("e4m3", "e5m2"):
        assert str(compat.fp8_format(kind).dtype).endswith("fnuz") is fnuz


def test_only_an_mi355x_pads_beyond_the_alignment(install):
    padded_further = {
        recipe
        for recipe in RECIPES
        if formats.padding_multiple(recipe, install.gpu.arch) != compat.alignment(recipe)
    }
    assert padded_further == ({"mxfp8"} if install.gpu == MI355X else set())


def test_unquantized_gemms(install):
    assert explain(install, QWEN).backend == install.plain
    assert explain(install, QWEN, torch.float16).backend == "triton"
    assert explain(install, UNALIGNED).backend == install.blas
    native = explain(install, QWEN, backend="cublaslt_grouped")
    assert (native.backend is not None) is (NATIVE in install.also_supports)


def test_float32_goes_to_blas_only_where_that_does_not_round_it(install):
    expected = "hipblaslt" if install.gpu.vendor == "rocm" else "torch"
    assert explain(install, MIXTRAL, torch.float32).backend == expected


def test_blas_declines_only_the_shape_that_hangs_an_mi355x(install):
    for shape in (DEEPSEEK, (8192, 8, 4096, 7168)):
        forced = explain(install, shape, backend=install.blas)
        assert (forced.backend is None) is ("hang" in str(forced)) is (install.gpu == MI355X)
    assert explain(install, DEEPSEEK, torch.float16, install.blas).backend
    assert explain(install, QWEN, backend=install.blas).backend


@pytest.mark.parametrize("format", ["fp8", "mxfp8", "nvfp4"])
def test_quantized_weights(install, format):
    assert explain(install, GPT_OSS, format=format).backend == "triton"
    in_te = format in EVERYWHERE | install.also_supports and format != install.faulty
    assert bool(explain(install, GPT_OSS, backend=install.blas, format=format).backend) is in_te
    # AMD's own source warns of wrong FP32 results from NVFP4.
    is_sound = in_te and (install.gpu.vendor, format) != ("rocm", "nvfp4")
    wide = explain(install, GPT_OSS, torch.float32, format=format)
    assert wide.backend == (install.blas if is_sound else "torch")
    in_fp16 = explain(install, GPT_OSS, torch.float16, install.blas, format=format)
    assert bool(in_fp16.backend) is (in_te and format != "nvfp4")


@pytest.mark.parametrize("recipe", RECIPES)
def test_recipes(install, recipe):
    expected = "torch" if recipe == install.faulty else install.blas
    is_supported = recipe in EVERYWHERE | install.also_supports
    assert explain(install, GPT_OSS, recipe=recipe).backend == (expected if is_supported else None)
    in_fp16 = explain(install, GPT_OSS, torch.float16, install.blas, recipe=recipe).backend
    assert bool(in_fp16) is (is_supported and expected != "torch" and "fp4" not in recipe)


@pytest.fixture
def nvidia(monkeypatch):
    def pose(gpu, te, cublas):
        pose_as(SOFTWARE["te2.21"]._replace(te=te, cublas=cublas), gpu, monkeypatch)
        return Install("", gpu, set())

    return pose


@pytest.mark.parametrize(
    ("gpu", "te", "cublas", "supported"),
    [
        (B200, "2.21.0", "13.6.2", True),
        (B200, "2.21.0", "13.7.0", False),
        (B300, "2.21.0", "13.8.0", False),
        (B300, "2.21.0", "13.8.1", True),
        (RUBIN, "2.21.0", "13.8.0", False),
        (RUBIN, "2.21.0", "13.8.1", True),
        (H100, "2.21.0", "13.3.0", False),
        (H100, "2.17.1", "13.4.0", False),
        (H100, "2.17.1", "13.8.1", True),
        (H100, "2.18.0", "13.7.0", True),
    ],
)
def test_the_native_grouped_gemm_by_cublas(nvidia, gpu, te, cublas, supported):
    nvidia(gpu, te, cublas)
    answer = compat.supports(NATIVE)
    assert answer.supported is supported
    assert supported or "13.8.1" in answer.reason


def test_the_cublas_that_we_advise_has_no_known_fault():
    ranges = [SpecifierSet(fault.cublas) for fault in faults.FAULTS if fault.cublas]
    assert ranges
    assert not any(faults.SOUND_CUBLAS in versions for versions in ranges)


@pytest.mark.parametrize(
    ("te", "needed"),
    [
        ("2.15.0", ["disable_rht", "disable_stochastic_rounding"]),
        ("2.18.0", ["disable_stochastic_rounding"]),
        ("2.19.0", []),
    ],
)
def test_nvfp4_on_sm_120_runs_only_without_what_is_broken(nvidia, te, needed):
    install = nvidia(RTX5090, te, "13.8.1")
    assert compat.supports("nvfp4").supported is (not needed)
    assert explain(install, QWEN, backend="cublaslt", format="nvfp4").backend
    x, weight = torch.ones(1, 1, dtype=torch.bfloat16), torch.ones(1, 1, 1)
    for given in range(len(needed) + 1):
        recipe = type("NVFP4BlockScaling", (), dict.fromkeys(needed[:given], True))()
        problem = Problem.of_call(x, weight, recipe)._replace(gpu=RTX5090)
        assert bool(dispatch.explain(problem, "auto").backend) is (given == len(needed))


@pytest.mark.parametrize(
    ("gpu", "cublas", "is_sound"),
    [
        *((B300, cublas, True) for cublas in ("13.4.1", "13.6.2", "13.8.0")),
        *((B300, cublas, False) for cublas in ("13.5.1", "13.7.0")),
        (RUBIN, "13.7.0", False),
        (B200, "13.7.0", True),
    ],
)
def test_nvfp4_leaves_a_cublas_that_gets_it_wrong(nvidia, gpu, cublas, is_sound):
    install = nvidia(gpu, "2.21.0", cublas)
    assert compat.supports("nvfp4").supported is is_sound
    assert explain(install, QWEN, recipe="nvfp4").backend == ("cublaslt" if is_sound else "torch")
    assert bool(explain(install, QWEN, backend="cublaslt", format="nvfp4").backend) is is_sound


@pytest.mark.parametrize(
    ("arch", "needs"),
    [("sm_90", False), ("sm_100", True), ("sm_120", True), ("gfx950", False), ("gfx1250", False)],
)
def test_where_block_scales_must_be_powers_of_two(monkeypatch, arch, needs):
    gpu = Gpu("", arch, "cuda" if arch.startswith("sm") else "rocm")
    monkeypatch.setattr(formats, "torch_gpu", lambda index: gpu)
    assert formats.needs_power_of_two_scales(torch.device("cuda", 0)) is needs
    assert not formats.needs_power_of_two_scales(torch.device("cpu"))


def test_the_expert_block_is_fused_whichever_backend_has_the_fastest_gemm(install):
    for format in (None, "mxfp8"):
        problem = Problem(install.gpu, torch.bfloat16, 1, 128, 2048, 768, format)
        assert dispatch.choose_for_block(problem, "auto") == "triton"
        assert dispatch.choose_for_block(problem, "torch") == "torch"


def test_an_adapter_has_our_kernels_only_where_they_were_timed(install, monkeypatch):
    monkeypatch.setattr(launch, "_compute_units", lambda device: 132)
    plan = gemm._plan.__wrapped__(0, torch.bfloat16, 4096, 16)
    assert (plan is not None) is (install.gpu == H100)
