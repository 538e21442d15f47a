import pytest

from compat._registry import faults
from tools.te_installs import write_metadata

REINSTALL = 'pip install --no-build-isolation "transformer-engine[pytorch]==2.21.0"'
CORE = "/site/transformer_engine/wheel_lib/libtransformer_engine.so"
NOT_FOUND = "cannot open shared object file: No such file or directory"

# What real installs raise; then words of the cause, and of the remedy.
FAILURES = [
    (
        f"OSError('{CORE}: undefined symbol: cublasLtGroupedMatrixLayoutInit_internal')",
        "newer cuBLAS",
        f'pip install "nvidia-cublas>={faults.SOUND_CUBLAS},<14"',
    ),
    (f"OSError('libnccl.so.2: {NOT_FOUND}')", "NCCL", "nvidia-nccl-cu13"),
    (f"OSError('libcudnn.so: {NOT_FOUND}')", "cuDNN", "nvidia-cudnn-cu13"),
    (f"OSError('libcublasLt.so.12: {NOT_FOUND}')", "library cublas", "CUDA_HOME"),
    (f"OSError('libhipblaslt.so.1: {NOT_FOUND}')", "libhipblaslt.so.1", "LD_LIBRARY_PATH"),
    (f"ImportError('libtorch_cuda.so: {NOT_FOUND}')", "GPU build of torch", "reinstall torch"),
    ("RuntimeError('curand shared object not found.')", "library curand", "CUDA_HOME"),
    (
        """__import__('subprocess').CalledProcessError(1, "ldconfig -p | grep 'libnvrtc'")""",
        "library nvrtc",
        "CUDA_HOME",
    ),
    (
        "ImportError('transformer_engine_torch.so: undefined symbol: _ZN3c104cuda9SetDeviceEi')",
        "ABI mismatch",
        "NVTE_PYTORCH_FORCE_BUILD=TRUE",
    ),
    ("AssertionError('Transformer Engine package version mismatch.')", "different", REINSTALL),
    ("RuntimeError('Multiple files found: [a.so, b.so]')", "different", REINSTALL),
    ("StopIteration", "extension is not installed", REINSTALL),
    (
        "FileNotFoundError('Could not find shared object file for Transformer Engine torch lib.')",
        "extension is not installed",
        REINSTALL,
    ),
    (
        "RuntimeError('Transformer Engine requires cuDNN 9.12.0 or later, but it is 9.1.0.')",
        "cuDNN 9.12.0",
        '"nvidia-cudnn-cu13>=9.12.0"',
    ),
    ("""OSError("libc.so.6: version `GLIBC_2.38' not found")""", "GLIBC_2.38", "git+https://"),
    (
        "AssertionError('ROCm 10.0 is detected but the library is built for 7.2')",
        "built for ROCm 7.2",
        "pip uninstall",
    ),
    ("""ModuleNotFoundError("No module named 'onnxscript'")""", "onnxscript", "install onnxscript"),
    ("SystemExit('{braces}')", "SystemExit: {braces}", REINSTALL),
    ("KeyError(1) from OSError('the root')", "caused by OSError: the root", REINSTALL),
]


@pytest.mark.parametrize(("error", "cause", "remedy"), FAILURES)
def test_a_failed_import_gets_its_cause_and_a_remedy(machine, error, cause, remedy):
    machine.add_torch()
    machine.add_te(pytorch=f"raise {error}")
    te = machine.probe()["te"]
    assert (te["state"], te["version"]) == ("broken", "2.21.0")
    assert cause in te["problem"]
    assert remedy in te["remedy"]


def test_the_meta_package_alone(machine):
    machine.add_torch()
    machine.add_te(names=["transformer_engine"], common="raise OSError('libcudnn.so')", core=False)
    te = machine.probe()["te"]
    assert "empty meta package" in te["problem"]
    assert te["remedy"] == f"pip uninstall -y transformer-engine && {REINSTALL}"


def test_nvidias_build_beside_amds_torch(machine):
    machine.add_torch("rocm")
    machine.add_te(common="raise RuntimeError('cudnn shared object not found.')")
    te = machine.probe()["te"]
    assert "built for cuda and torch for rocm" in te["problem"]
    assert "ROCm/TransformerEngine" in te["remedy"]


def test_te_without_torch(machine):
    machine.add_te()
    assert "needs torch, which is absent" in machine.probe()["te"]["problem"]


def test_te_beside_a_broken_torch(machine):
    machine.add_package("torch", "2.11.0", "raise OSError('libcudart.so.13')")
    machine.add_te()
    report = machine.probe()
    assert report["torch"]["problem"] == "OSError: libcudart.so.13"
    assert report["te"]["remedy"] == report["torch"]["remedy"]


def test_a_distribution_whose_files_are_gone(machine):
    machine.add_torch()
    write_metadata(machine.site, "transformer_engine_torch", "2.21.0")
    assert "Python package is missing" in machine.probe()["te"]["problem"]
