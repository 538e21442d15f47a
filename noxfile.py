"""`nox` runs all that needs no GPU. `nox -s te` covers every TE release; `nox -s gpu` the GPU."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import nox

sys.path.insert(0, str(Path(__file__).parent))
from tools import te_installs

nox.needs_version = ">=2025.2.9"
nox.options.sessions = [
    *("lint", "types", "tests", "references", "kernels(pinned)", "te_spread", "hf_spread")
]
# Python compiles what is imported, once. pip would compile all, and many images keep nothing.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

# Both layouts, each signature of `general_grouped_gemm`, and AMD's packaging.
SPREAD = ("2.1.0", "2.10.0", "2.21.0", "rocm7")
# Releases of transformers, each with a PEFT of its time.
HF = {
    "4.57.6": "0.17.1",
    "5.0.0": "0.18.1",
    "5.3.0": "0.19.1",
    "5.8.1": "0.20.0",
    "5.14.1": "0.20.0",
    "5.17.0": "0.21.0",
    "5.22.2": "0.21.3",
    "5.24.0": "0.21.3",
    "5.27.1": "0.22.0",
}
OLDEST, *_, NEWEST = HF
PINS = ("-c", "ci/constraints.txt")
TRITONS = {"oldest": ["triton==3.4.0"], "pinned": [*PINS, "triton"], "newest": ["triton==3.9.0"]}
TE_NEEDS = ("einops", "importlib-metadata", "onnx", "onnxscript", "pydantic")
REFERENCES = "tests/quantized/test_references.py"
TOOLS = ("import-linter", "mypy", "ruff")

shared = {}
in_shared_environment = nox.session(python=False, requires=["environment"])
beside_shared_environment = nox.session(reuse_venv=True, requires=["environment"])


@nox.session(reuse_venv=True)
def environment(session):
    """The one environment that the sessions below share, since torch takes minutes to install."""
    pip_install(session, *PINS, "-e", ".[torch,test]", "triton", *TE_NEEDS, *TOOLS)
    shared["bin"] = Path(session.bin)


def pip_install(session, *arguments):
    session.install("--no-compile", *arguments)


def install_beside_shared(session, *arguments):
    """Into the session's own environment, which finds torch and the rest in the shared one."""
    own, common = (
        next(Path(each).parent.glob("lib/*/site-packages")) for each in (session.bin, shared["bin"])
    )
    (own / "shared.pth").write_text(f"import site; site.addsitedir({str(common)!r})\n")
    pip_install(session, *arguments)


def install_hf(session, release):
    install_beside_shared(session, f"transformers=={release}", f"peft=={HF[release]}")


def run_in_parallel(session, *arguments, **variables):
    options = ("-q", "-n", "auto", "--maxprocesses", "8", "-m", "not gpu and not te and not large")
    variables |= {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    session.run("python", "-m", "pytest", *options, *arguments, *session.posargs, env=variables)


def run(session, program, *arguments, **variables):
    session.run(shared["bin"] / program, *arguments, env=variables)


def download(session, folder, package, releases):
    """In two halves at once, since most of the time goes to starting pip for each release."""
    command = ("python", "-m", "tools.catalogue.index", str(folder), package)
    halves = (list(releases)[first::2] for first in (0, 1))
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda half: run(session, *command, *half), halves))


@in_shared_environment
def lint(session):
    run(session, "ruff", "check")
    run(session, "ruff", "format", "--check")
    run(session, "lint-imports")


@in_shared_environment
def types(session):
    run(session, "mypy")


@beside_shared_environment
def tests(session):
    """On the CPU, with the portable kernels in Triton's interpreter."""
    install_hf(session, NEWEST)
    run_in_parallel(session, "--ignore", "tests/hf")


@beside_shared_environment
def references(session):
    """Our quantised bytes against torchao's. It stays apart, since transformers would import it."""
    install_beside_shared(session, *PINS, "torchao")
    session.run("python", "-m", "pytest", "-q", "-k", "torchao", REFERENCES)


@beside_shared_environment
def large(session):
    """Fine-tunes the experts of a real 1B model on the CPU, and has PEFT merge the result."""
    install_hf(session, NEWEST)
    session.run("python", "-m", "pytest", "-q", "-m", "large", "tests/test_example.py")


@beside_shared_environment
@nox.parametrize("triton", list(TRITONS), ids=list(TRITONS))
def kernels(session, triton):
    """Compile the kernels for AMD's and NVIDIA's GPUs, with none present."""
    install_beside_shared(session, "--no-deps", *TRITONS[triton])
    session.run(
        "python", "-m", "tools.compile_kernels", *session.posargs, env={"OMP_NUM_THREADS": "1"}
    )


@in_shared_environment
@nox.parametrize("install", list(te_installs.INSTALLS), ids=list(te_installs.INSTALLS))
def te(session, install):
    """The registry's tests on one real TE release, or on a ROCm-shaped install made from one."""
    root = (session.cache_dir / "te" / install).resolve()
    download(session, root.parent, "transformer_engine", te_installs.RELEASES)
    run(session, "python", "-m", "tools.te_installs", install, str(root))
    run(
        session,
        "pytest",
        *("-q", "-n", "2", "-m", "(te or install) and not gpu"),
        *("tests/registry", "tests/grouped_gemm/test_te_wiring.py", REFERENCES),
        *session.posargs,
        PYTHONPATH=str(root / "site"),
        OMP_NUM_THREADS="1",
        TE_INSTALL=install,
        UPSTREAM="transformer_engine",
        UPSTREAM_RELEASE=te_installs.INSTALLS[install].release,
        UPSTREAM_WHEELS=str(root.parent),
        TE_STOCK_WHEEL=str(root / "stock"),
        CUDA_VISIBLE_DEVICES="",
    )


@nox.session(python=False, requires=[f"te({install})" for install in SPREAD])
def te_spread(session):
    """`te` on a spread of installs."""


@beside_shared_environment
@nox.parametrize("release", list(HF), ids=list(HF))
def hf(session, release):
    """All that depends on transformers' or PEFT's release, in an environment for each."""
    wheels = (session.cache_dir / "transformers").resolve()
    download(session, wheels, "transformers", HF)
    install_hf(session, release)
    run_in_parallel(
        session,
        *("tests/hf", "tests/registry/test_every_name.py", "tests/registry/test_transformers.py"),
        UPSTREAM="transformers",
        UPSTREAM_RELEASE=release,
        UPSTREAM_WHEELS=str(wheels),
    )


@nox.session(python=False, requires=[f"hf({release})" for release in (OLDEST, NEWEST)])
def hf_spread(session):
    """`hf` on the oldest release and the newest."""


@nox.session(python=False)
def gpu(session):
    """The GPU tests, on the torch and TE of the active environment. Installs nothing."""
    session.run("ci/gpu-tests.sh", *session.posargs)
