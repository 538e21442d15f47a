"""`nox` runs all that needs no GPU. `nox -s te` covers every TE release; `nox -s gpu` the GPU."""

import sys
from pathlib import Path

import nox

sys.path.insert(0, str(Path(__file__).parent))
from tools import te_installs

nox.needs_version = ">=2025.2.9"
nox.options.sessions = ["lint", "types", "tests", "kernels", "te_spread", "transformers_spread"]

# One release for each layout and each signature of `general_grouped_gemm`, and AMD's oldest and
# newest packaging.
SPREAD = ("2.1.0", "2.9.0", "2.10.0", "2.14.1", "2.21.0", "rocm-source", "rocm7")
# One release for each form of the mask functions, and of transformers' lazy modules.
TRANSFORMERS = ("4.57.6", "5.0.0", "5.3.0", "5.8.1", "5.14.1", "5.24.0", "5.27.1")
TRANSFORMERS_SPREAD = ("4.57.6", "5.8.1", "5.27.1")
TE_NEEDS = ("einops", "importlib-metadata", "onnx", "onnxscript", "pydantic")
TOOLS = ("import-linter", "mypy", "ruff")

shared = {}
in_shared_environment = nox.session(python=False, requires=["environment"])


@nox.session(reuse_venv=True)
def environment(session):
    """The one environment that the sessions below share, since torch takes minutes to install."""
    session.install("-c", "ci/constraints.txt", "-e", ".[hf,test]", "triton", *TE_NEEDS, *TOOLS)
    shared["bin"] = Path(session.bin)


def run(session, program, *arguments, **variables):
    session.run(shared["bin"] / program, *arguments, env=variables)


def download(session, folder, package, releases):
    run(session, "python", "-m", "tools.catalogue.index", str(folder), package, *releases)


@in_shared_environment
def lint(session):
    run(session, "ruff", "check")
    run(session, "ruff", "format", "--check")
    run(session, "lint-imports")


@in_shared_environment
def types(session):
    run(session, "mypy")


@in_shared_environment
def tests(session):
    """On the CPU, with the portable kernels in Triton's interpreter."""
    options = ("-q", "-n", "auto", "--maxprocesses", "8", "-m", "not gpu and not te")
    run(session, "pytest", *options, *session.posargs, OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="")


@in_shared_environment
def kernels(session):
    """Compile the kernels for AMD's and NVIDIA's GPUs, with none present."""
    run(session, "python", "-m", "tools.compile_kernels")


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
        *(
            "-q",
            "-m",
            "(te or install) and not gpu",
            "tests/registry",
            "tests/grouped_gemm/test_te_wiring.py",
        ),
        *session.posargs,
        PYTHONPATH=str(root / "site"),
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


@in_shared_environment
@nox.parametrize("release", TRANSFORMERS, ids=TRANSFORMERS)
def transformers(session, release):
    """The registry's tests on one real transformers release, laid over the shared environment."""
    site = (session.cache_dir / "transformers" / release).resolve()
    download(session, site.parent, "transformers", TRANSFORMERS)
    if not site.exists():  # with its own `kernels`, since it fails to import beside a newer one
        wanted = (
            "--target",
            str(site),
            f"transformers[kernels,hub-kernels]=={release}",
            "numpy<2.4",
        )
        run(session, "python", "-m", "pip", "install", "-q", "--no-warn-conflicts", *wanted)
    run(
        session,
        "pytest",
        # An older huggingface_hub lacks the plugin that the shared one announces.
        *("-q", "-p", "no:huggingface_hub", "-m", "not gpu and not te"),
        *("tests/registry/test_every_name.py", "tests/registry/test_transformers.py"),
        *session.posargs,
        PYTHONPATH=str(site),
        UPSTREAM="transformers",
        UPSTREAM_RELEASE=release,
        UPSTREAM_WHEELS=str(site.parent),
        CUDA_VISIBLE_DEVICES="",
    )


@nox.session(python=False, requires=[f"transformers({each})" for each in TRANSFORMERS_SPREAD])
def transformers_spread(session):
    """`transformers` on the oldest release, the newest, and one between."""


@nox.session(python=False)
def gpu(session):
    """The GPU tests, on the torch and TE of the active environment. Installs nothing."""
    session.run("ci/gpu-tests.sh", *session.posargs)
