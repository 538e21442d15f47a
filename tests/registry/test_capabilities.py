"""`supports` on descriptions of GPUs. Where TE is needed, its real checks see the same GPU."""

import json
import subprocess
import sys
from dataclasses import replace

import pytest
from packaging.version import Version

import compat
from compat._environment.report import Blas, Gpu
from compat._registry import capabilities
from compat._registry.capability_table import CAPABILITIES
from compat._registry.faults import FAULTS
from compat._registry.ranks import differences
from tests.registry.test_resolve_releases import since

RECIPES = ("fp8", "fp8_current_scaling", "fp8_block_scaling", "mxfp8", "nvfp4", "mxfp4")
MI355X = {"name": "AMD Instinct MI355X", "gcnArchName": "gfx950:sramecc+"}
# As AMD's fork decides, which remembers its first answer.
ROCM_QUANTIZATION = """
    import functools, os
    @functools.cache
    def check_mxfp8_support():
        return os.getenv("NVTE_ROCM_ENABLE_MXFP8", "0") != "0", "MXFP8 support is not enabled."
    def check_fp8_block_scaling_support():
        return False, "FP8 block scaled gemm not yet supported for ROCm"
"""


@pytest.fixture
def on(monkeypatch):
    def describe(arch, cublas="13.4"):
        torch, te = pytest.importorskip("torch"), replace(compat.probe().te, vendor="cuda")
        home = sys.modules[compat.resolve("check_fp8_support").__module__]
        number = (int(arch[3:-1]), int(arch[-1]))
        monkeypatch.setattr(home, "get_device_compute_capability", lambda: number)
        monkeypatch.setattr(torch.version, "cuda", "13.0")
        for name, value in list(vars(home).items()):  # TE remembers its verdicts
            if name.endswith("_SUPPORT"):
                monkeypatch.setattr(home, name, None)
            elif name.startswith("check_") and hasattr(value, "cache_clear"):
                monkeypatch.setattr(home, name, value.__wrapped__)
        monkeypatch.setattr(capabilities, "load_te", lambda: te)
        monkeypatch.setattr(capabilities, "current_gpu", lambda: Gpu("", arch, "cuda"))
        monkeypatch.setattr(capabilities, "find_blas", lambda: Blas("cuBLASLt", Version(cublas)))

    return describe


@pytest.mark.te
@pytest.mark.parametrize(
    ("arch", "first_releases"),
    [
        ("sm_80", {}),
        ("sm_90", {"fp8": 0, "fp8_current_scaling": 2, "fp8_block_scaling": 3}),
        ("sm_100", {"fp8": 0, "fp8_current_scaling": 2, "fp8_block_scaling": 9,
                    "mxfp8": 0, "nvfp4": 8}),
        ("sm_120", {"fp8": 0, "fp8_current_scaling": 2, "fp8_block_scaling": 9, "nvfp4": 19}),
    ],
)  # fmt: skip
def test_recipes_by_release_and_gpu(on, arch, first_releases):
    on(arch)
    expected = {name for name, first in first_releases.items() if since(first)}
    assert {name for name in RECIPES if compat.supports(name)} == expected


@pytest.mark.te
@pytest.mark.parametrize(
    ("capability", "arch", "first"),
    [
        ("native_grouped_gemm", "sm_90", 18),
        ("native_grouped_gemm", "sm_100", 14),
        ("delay_wgrad_compute", "sm_80", 3),
        ("delay_wgrad_hooks", "sm_90", 7),
        ("delay_wgrad_cuda_graphs", "sm_90", 11),
        ("grouped_linear", "sm_80", 0),
        ("cuda_graphs", "sm_80", 0),
        ("quantized_weights", "sm_90", 0),
    ],
)
def test_other_capabilities_by_release(on, capability, arch, first):
    on(arch)
    assert bool(compat.supports(capability)) is since(first)


@pytest.mark.te
def test_the_reason_names_each_obstacle_and_a_partial_fault_is_a_caveat(on):
    on("sm_90", cublas="13.1")
    with pytest.raises(NotImplementedError, match=r"needs cuBLAS 13\.4 on sm_90, and 13\.1 is"):
        compat.require("native_grouped_gemm")
    assert compat.require("fp8") is None
    on("sm_100")
    assert bool(compat.supports("native_grouped_gemm").caveats) is (since(14) and not since(16))


@pytest.fixture
def rocm(machine):
    def install(gpu=MI355X):
        machine.add_torch("rocm", [gpu])
        machine.add_te("2.14.0.dev0+e6ede467", ["transformer_engine"], common="te_rocm_build = 1")
        recipes = (
            "DelayedScaling = Float8BlockScaling = MXFP8BlockScaling = MXFP4BlockScaling = int"
        )
        machine.write("transformer_engine/common/recipe/__init__.py", recipes)
        machine.write("transformer_engine/pytorch/quantization.py", ROCM_QUANTIZATION)
        return machine

    return install


@pytest.mark.parametrize(
    ("arch", "expected"),
    [("gfx90a", []), ("gfx942", ["fp8"]), ("gfx950", ["fp8", "mxfp8", "mxfp4"])],
)
def test_amds_gpus_are_told_by_name(rocm, arch, expected):
    code = f"""
        import os
        os.environ["NVTE_ROCM_ENABLE_MXFP8"] = "1"
        print([name for name in {RECIPES} if compat.supports(name)])
    """
    assert rocm({"name": "AMD", "gcnArchName": arch}).output_of(code) == str(expected)


def test_asking_before_amds_switch_is_set_does_not_spoil_tes_own_answer(rocm):
    code = """
        import os
        print(compat.supports("mxfp8").reason)
        os.environ["NVTE_ROCM_ENABLE_MXFP8"] = "1"
        print(bool(compat.supports("mxfp8")))
    """
    reason, later = rocm().output_of(code).splitlines()
    assert ("NVTE_ROCM_ENABLE_MXFP8=1" in reason, later) == (True, "True")


@pytest.mark.slow
def test_doctor_shows_the_answers_and_the_faults_that_apply(rocm):
    machine = rocm()
    document = json.loads(machine.python("-m", "compat", "doctor", "--json").stdout)
    assert document["capabilities"]["mxfp4"]["supported"] is True
    assert "not yet supported for ROCm" in document["capabilities"]["fp8_block_scaling"]["reason"]
    assert [fault["capability"] for fault in document["faults"]] == [
        "grouped_gemm",
        "grouped_linear",
        "fp8_block_scaling",
        "mxfp8",
        "nvfp4",
    ]
    assert (
        "Known fault in grouped_gemm: hipBLASLt" in machine.python("-m", "compat", "doctor").stdout
    )


def test_without_te_every_answer_is_no(machine):
    code = f"print({{compat.supports(name).reason for name in {list(CAPABILITIES)}}})"
    assert machine.output_of(code) == "{'Transformer Engine is not installed'}"


def test_overrides_nest_and_can_be_undone_in_any_order():
    original = compat.supports("mxfp4")
    outer, inner = compat.override(mxfp4=True, nvfp4=True), compat.override(mxfp4=False)
    assert (bool(compat.supports("mxfp4")), bool(compat.supports("nvfp4"))) == (False, True)
    outer.undo()
    assert "override switched it off" in compat.supports("mxfp4").reason
    inner.undo()
    assert compat.supports("mxfp4") == original


def test_a_wrong_override_changes_nothing():
    with pytest.raises(ValueError, match="Did you mean 'mxfp8'"):
        compat.override(mxfp4=True, mx_fp8=True)
    with pytest.raises(TypeError, match="True or False"):
        compat.override(mxfp4="no")
    assert "override" not in compat.supports("mxfp4").reason


@pytest.mark.parametrize("name", ["FP8", "", None, ["fp8"]])
def test_an_unknown_capability_lists_the_known(name):
    with pytest.raises(ValueError, match="They are fp8, "):
        compat.supports(name)


def test_each_fault_belongs_to_a_capability():
    assert {fault.capability for fault in FAULTS} <= CAPABILITIES.keys()


@pytest.mark.parametrize(
    ("arch", "dtype", "largest"),
    [("sm_90", "e4m3fn", 448), ("gfx942:sramecc+", "e4m3fnuz", 240), ("gfx950", "e4m3fn", 448)],
)
def test_the_fp8_format(arch, dtype, largest):
    torch = pytest.importorskip("torch")
    found = compat.fp8_format(arch=arch)
    assert (found.dtype, found.max) == (getattr(torch, f"float8_{dtype}"), largest)
    assert compat.fp8_format("e5m2", arch=arch).max == 57344
    with pytest.raises(ValueError, match="'e4m3' or 'e5m2'"):
        compat.fp8_format("hybrid")


def test_the_alignment():
    assert [compat.alignment("mxfp8", arch=a) for a in ("sm_100", "gfx950", "gfx1250")] == [
        32,
        128,
        32,
    ]
    assert [compat.alignment(name, arch="gfx950") for name in ("fp8", "mxfp4")] == [16, 256]
    with pytest.raises(ValueError, match="Did you mean 'nvfp4'"):
        compat.alignment("nvfp", arch="sm_100")
    with pytest.raises(ValueError, match="such as 'sm_90'"):
        compat.alignment("fp8", arch="H100")


@pytest.mark.te
@pytest.mark.parametrize("name", ["DelayedScaling", "MXFP8BlockScaling", "NVFP4BlockScaling"])
def test_the_alignment_is_tes_own_on_nvidia(name):
    recipe, theirs = (
        compat.resolve(name, None),
        compat.resolve("get_align_size_for_quantization", None),
    )
    if not (recipe and theirs):
        pytest.skip("this TE lacks the recipe or the function")
    ours = compat.alignment(recipe(), arch="sm_100")
    assert ours == theirs(recipe()) if since(12) else ours % theirs(recipe()) == 0


def test_the_odd_ranks_are_named():
    usual, odd = {"te": "2.21.0", "fp8": "yes"}, {"te": "2.14.1", "fp8": "yes"}
    gathered = [(0, "a", odd), (1, "a", odd), *((rank, "b", usual) for rank in (2, 3, 4))]
    assert list(map(str, differences(gathered))) == [
        "te is 2.14.1 on ranks 0, 1 (a), and usually 2.21.0"
    ]


@pytest.mark.slow
def test_real_ranks_find_the_one_with_an_override(tmp_path):
    pytest.importorskip("torch")
    assert compat.compare_ranks() == []
    code = f"""
import sys, compat, torch.distributed as dist
rank = int(sys.argv[1])
dist.init_process_group("gloo", init_method="file://{tmp_path}/store", rank=rank, world_size=2)
same = compat.compare_ranks()
compat.override(mxfp4=rank == 1)
print(same, [(found.fact, found.value, found.ranks) for found in compat.compare_ranks()])
dist.destroy_process_group()
"""
    ranks = [
        subprocess.Popen([sys.executable, "-c", code, r], stdout=subprocess.PIPE, text=True)
        for r in "01"
    ]
    outputs = {process.communicate()[0].splitlines()[-1] for process in ranks}
    assert outputs == {"[] [('mxfp4', 'supported', (1,))]"}
