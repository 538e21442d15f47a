"""`nox` is the quick run. `nox -s ci` adds the rest of what CI runs; `nox -l` lists every session.

Arguments after `--` go to pytest, or to the compile check.
"""

import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import nox

sys.path.insert(0, str(Path(__file__).parent))
from tools import te_installs

nox.needs_version = ">=2025.2.9"
nox.options.sessions = ["lint", "types", "tests"]
# Let Python cache the bytecode of what is imported. pip would compile far more than that.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

# Both module layouts, each signature of `general_grouped_gemm`, and AMD's packaging.
TE_SPREAD = ("2.1.0", "2.10.0", "2.21.0", "rocm7")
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
OLDEST_HF, *_, NEWEST_HF = HF
# Releases of Megatron Core, each with a TE that it supports, and the other frameworks' packages.
FRAMEWORKS = {
    "0.16.1": ("2.9.0", ()),
    "0.21.0": (
        "2.21.0",
        (
            "nvidia-resiliency-ext==0.7.1",  # for its asynchronous save
            "nemo-automodel==0.7.0",
            *("torchtitan==0.4.0", "spmd_types==0.3.1", "torch_remat==0.2.2"),
        ),
    ),
}
TRAINERS = (
    "trl==1.21.0",
    "liger-kernel==0.8.7",
    "bitsandbytes==0.51.0",
    "compressed-tensors==0.21.0",
    "nvidia-modelopt==0.49.0",
)
# The inference servers, without the GPU packages that they ask for, and what their loaders import.
SERVERS = (
    *("vllm==0.36.0", "sglang==1.0.1", "torchvision==0.28.0", "compressed-tensors==0.20.1"),
    *("xgrammar==0.2.9", "llguidance==1.7.6", "apache-tvm-ffi==0.1.11", "oss-harmony==0.0.12"),
)
SERVERS_NEED = (
    *("aiohttp", "blake3", "cachetools", "cbor2", "dill", "fastapi", "gguf", "ijson", "ipython"),
    *("jsonschema", "loguru", "meteorjson", "msgspec", "openai", "partial-json-parser", "pillow"),
    *("prometheus_client", "py-cpuinfo", "pybase64", "pyzmq", "requests", "sentencepiece"),
    *("setproctitle", "tiktoken", "uvicorn", "uvloop", "xxhash"),
)
# Megatron's wheels are for Python 3.12 on Linux, but the tests use none of their compiled code.
AS_PYTHON_3_12 = (
    *("--python-version=3.12", "--only-binary=:all:"),
    *("--platform=manylinux_2_28_x86_64", "--platform=manylinux_2_39_x86_64"),
)
PINS = ("-c", "ci/constraints.txt")
TRITONS = {"oldest": ["triton==3.4.0"], "pinned": [*PINS, "triton"], "newest": ["triton==3.9.0"]}
TE_NEEDS = ("einops", "importlib-metadata", "onnx", "onnxscript", "pydantic")
TOOLS = ("build", "import-linter", "mypy", "pytest-cov", "ruff")

ON_CPU = "not gpu and not te and not large"
CPU_VARIABLES = {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
PYTEST = ("-m", "pytest", "-q", "-n", "auto", "--maxprocesses", "8")
REFERENCES = "tests/quantized/test_references.py"
EVERY_NAME = "tests/registry/test_every_name.py"

bins = {}  # the `bin` folder of each shared environment, once its session has run
in_torch_env = nox.session(python=False, requires=["torch_env"])
in_hf_env = nox.session(python=False, requires=["hf_env"])
on_top_of_hf_env = nox.session(reuse_venv=True, requires=["hf_env"])
on_top_of_torch_env = nox.session(reuse_venv=True, requires=["torch_env"])


# The quick run.


@in_torch_env
def lint(session):
    """Ruff, and the import layers."""
    run_in("torch_env", session, "ruff", "check")
    run_in("torch_env", session, "ruff", "format", "--check")
    run_in("torch_env", session, "lint-imports")


@in_torch_env
def types(session):
    """Strict mypy."""
    run_in("torch_env", session, "mypy")


@in_hf_env
def tests(session):
    """The quick CPU tests of every part. Kernels run in Triton's interpreter."""
    run_tier(session, "not slow and not hub")


# The rest of CI.


@nox.session(
    python=False,
    requires=[
        *("wheel", "slow", "references", "kernels(pinned)", "te_spread"),
        *(
            f"hf({OLDEST_HF})",
            "hf_names",
            "remote_code",
        ),
        *(f"frameworks({release})" for release in FRAMEWORKS),
        "trainers",
        "coverage",
    ],
)
def ci(session):
    """All that CI runs after the quick run."""


@in_hf_env
def slow(session):
    """The CPU tests that `tests` leaves out. One downloads a small model."""
    run_tier(session, "slow or hub")


@in_torch_env
def coverage(session):
    """Report what `tests` and `slow` recorded under COVERAGE=1, also in reports/coverage."""
    measured = sorted(coverage_folder(session).glob("*.coverage"))
    if not measured:
        session.skip("nothing was measured; run `COVERAGE=1 nox -s tests slow coverage`")
    combined = {"COVERAGE_FILE": str(coverage_folder(session) / "combined")}
    for command in (("combine", "-q", "--keep", *measured), ("html", "-q"), ("report",)):
        run_in("torch_env", session, "coverage", *command, **combined)


@nox.session(requires=["hf_env"])
def wheel(session):
    """Build the sdist and its wheel, and test that in a new environment, outside the checkout."""
    dist = Path(session.create_tmp(), "dist")
    shutil.rmtree(dist, ignore_errors=True)
    build = (bins["torch_env"] / "python", "-m", "build", "--outdir", dist)
    session.run(*build, external=True, silent=True)
    (built,) = dist.glob("*.whl")
    session.run("python", "ci/check_wheel.py", built)

    pip_install(session, str(built), "hypothesis", "pytest", "pytest-timeout", "pytest-xdist")
    run_installed = ("python", "ci/run_installed.py", "-q")
    session.run(*run_installed, "tests/test_package.py", env=CPU_VARIABLES)
    # Now with torch. Plain paths do not activate the editable install that those folders hold.
    paths = "".join(f"{site_packages(bins[name])}\n" for name in ("hf_env", "torch_env"))
    (site_packages(session.bin) / "shared.pth").write_text(paths)
    session.run(*run_installed, "-m", "not slow", "tests/release", env=CPU_VARIABLES)


@on_top_of_torch_env
def references(session):
    """Our quantized bytes against torchao's, which stays apart since transformers imports it."""
    install_on_top(session, *PINS, "torchao")
    session.run("python", "-m", "pytest", "-q", "-k", "torchao", REFERENCES)


@on_top_of_torch_env
@nox.parametrize("triton", list(TRITONS), ids=list(TRITONS))
def kernels(session, triton):
    """Compile the kernels for AMD's and NVIDIA's GPUs, with none present."""
    install_on_top(session, "--no-deps", *TRITONS[triton])
    session.run(
        "python", "-m", "tools.compile_kernels", *session.posargs, env={"OMP_NUM_THREADS": "1"}
    )


@in_torch_env
@nox.parametrize("install", list(te_installs.INSTALLS), ids=list(te_installs.INSTALLS))
def te(session, install):
    """The registry's tests on one real TE release, or on a ROCm-shaped install made from one."""
    wheels = (session.cache_dir / "te").resolve()
    root = wheels / install
    download(session, wheels, "transformer_engine", te_installs.RELEASES)
    run_in("torch_env", session, "python", "-m", "tools.te_installs", install, root)
    run_in(
        "torch_env",
        session,
        *("pytest", "-q", "-n", "2", "-m", "(te or install) and not gpu"),
        *("tests/registry", "tests/check", "tests/grouped_gemm/test_te_wiring.py", REFERENCES),
        *session.posargs,
        PYTHONPATH=str(root / "site"),
        TE_INSTALL=install,
        TE_STOCK_WHEEL=str(root / "stock"),
        UPSTREAM="transformer_engine",
        UPSTREAM_RELEASE=te_installs.INSTALLS[install].release,
        UPSTREAM_WHEELS=str(wheels),
        **CPU_VARIABLES,
    )


@nox.session(python=False, requires=[f"te({install})" for install in TE_SPREAD])
def te_spread(session):
    """`te` on four installs that differ the most."""


@on_top_of_torch_env
@nox.parametrize("release", list(HF), ids=list(HF))
def hf(session, release):
    """All that depends on the release of transformers or PEFT, on one release."""
    install_hf(session, release)
    session.run(
        *("python", *PYTEST, "-m", ON_CPU),
        *("tests/hf", "tests/registry/test_transformers.py", EVERY_NAME),
        *session.posargs,
        env=CPU_VARIABLES | upstream_transformers(session, release),
    )


@in_hf_env
def hf_names(session):
    """Resolve every name on the newest transformers: the part of `hf` that no tier runs."""
    variables = CPU_VARIABLES | upstream_transformers(session, NEWEST_HF)
    run_in("hf_env", session, "python", *PYTEST, EVERY_NAME, *session.posargs, **variables)


@on_top_of_hf_env
def remote_code(session):
    """transformers 4.57's model files as custom code on the newest release, against 4.57 itself."""
    install_on_top(session, f"transformers=={OLDEST_HF}")
    variables = {"PYTHON_WITH_TRANSFORMERS_4": f"{session.bin}/python", "HF_HUB_OFFLINE": "1"}
    command = (
        bins["hf_env"] / "python",
        "-m",
        "pytest",
        "-q",
        "tests/hf/remote_code/test_families.py",
    )
    session.run(*command, *session.posargs, env=CPU_VARIABLES | variables, external=True)


@in_hf_env
@nox.parametrize("megatron", list(FRAMEWORKS), ids=list(FRAMEWORKS))
def frameworks(session, megatron):
    """Inside Megatron Core, on the Python source of TE. With 0.21, Automodel and torchtitan too."""
    (te_release, others), wheels = FRAMEWORKS[megatron], (session.cache_dir / "te").resolve()
    site, te_root = (session.cache_dir / f"megatron-{megatron}").resolve(), wheels / te_release
    install = ("pip", "install", "-q", "--no-deps", "--no-compile", "--upgrade", f"--target={site}")
    packages = (*AS_PYTHON_3_12, f"megatron-core=={megatron}", *others)
    run_in("torch_env", session, "python", "-m", *install, *packages)
    run_in("torch_env", session, "python", "-m", "tools.te_installs", te_release, te_root)
    run_in(
        "hf_env",
        session,
        *("python", *PYTEST, "-m", ON_CPU, "--disable-warnings", "tests/frameworks"),
        *session.posargs,
        PYTHONPATH=f"{site}{os.pathsep}{te_root / 'site'}",
        **CPU_VARIABLES,
    )


@on_top_of_hf_env
def trainers(session):
    """Inside Trainer and TRL, and beside Liger, bitsandbytes, compressed-tensors and ModelOpt."""
    install_on_top(session, *PINS, *TRAINERS, below="hf_env")
    published = sorted(map(str, Path("tests/hf").glob("test_published_*.py")))
    tests = ("-m", ON_CPU, "--disable-warnings", "tests/trainers", *published)
    session.run("python", *PYTEST, *tests, *session.posargs, env=CPU_VARIABLES)


# On request only.


@on_top_of_hf_env
def large(session):
    """Fine-tune the experts of a real 1B model on the CPU: with each example, and in 4 bits."""
    install_on_top(session, *PINS, TRAINERS[0], below="hf_env")
    tests = ("tests/test_example.py", "tests/trainers")
    session.run("python", "-m", "pytest", "-q", "-m", "large", *tests, *session.posargs)


@on_top_of_hf_env
def servers(session):
    """Load exported adapters with vLLM's and SGLang's own code, on the CPU."""
    install_on_top(session, *PINS, *SERVERS_NEED, below="hf_env")
    pip_install(session, "--no-deps", *SERVERS)
    tests = "tests/hf/test_serving_servers.py"
    session.run("python", "-m", "pytest", "-q", tests, *session.posargs, env=CPU_VARIABLES)


@nox.session(python=False)
def gpu(session):
    """The GPU tests, on the torch and TE of the active environment. Installs nothing."""
    session.run("ci/gpu-tests.sh", *session.posargs)


# Shared environments, since torch takes minutes to install.


@nox.session(reuse_venv=True)
def torch_env(session):
    """Install torch, Triton and the tools, for the other sessions."""
    pip_install(session, *PINS, "-e", ".[torch,test]", "triton", *TE_NEEDS, *TOOLS)
    bins["torch_env"] = Path(session.bin)


@on_top_of_torch_env
def hf_env(session):
    """Add the newest transformers and PEFT, apart, since their dependencies break older ones."""
    install_hf(session, NEWEST_HF)
    bins["hf_env"] = Path(session.bin)


def run_in(environment, session, program, *arguments, **variables):
    session.run(bins[environment] / program, *arguments, env=variables)


def run_tier(session, marks):
    """Run the CPU tests with these marks. COVERAGE=1 records coverage, for a quarter more time."""
    measure = ("--cov", "--cov-report=") if os.environ.get("COVERAGE") == "1" else ()
    run_in(
        "hf_env",
        session,
        *("python", *PYTEST, "-m", f"({marks}) and not install and {ON_CPU}"),
        *measure,
        *session.posargs,
        COVERAGE_FILE=str(coverage_folder(session) / f"{session.name}.coverage"),
        **CPU_VARIABLES,
    )


def coverage_folder(session):
    folder = (session.cache_dir / "coverage").resolve()
    folder.mkdir(exist_ok=True)
    return folder


def pip_install(session, *arguments):
    session.install("--no-compile", *arguments)


def site_packages(bin_folder):
    return next(Path(bin_folder).parent.glob("lib/*/site-packages"))


def install_on_top(session, *arguments, below="torch_env"):
    """Install into the session's own environment, which finds all else in the one below."""
    shared = str(site_packages(bins[below]))
    link = site_packages(session.bin) / "shared.pth"
    link.write_text(f"import site; site.addsitedir({shared!r})\n")
    pip_install(session, *arguments)


def install_hf(session, release):
    install_on_top(session, f"transformers=={release}", f"peft=={HF[release]}")


def upstream_transformers(session, release):
    """Download the wheels that EVERY_NAME reads, and return the variables that point it there."""
    wheels = (session.cache_dir / "transformers").resolve()
    download(session, wheels, "transformers", HF)
    return {"UPSTREAM": "transformers", "UPSTREAM_RELEASE": release, "UPSTREAM_WHEELS": str(wheels)}


def download(session, folder, package, releases):
    """Download wheels in two halves at once, since most of the time goes to starting pip."""
    command = ("python", "-m", "tools.catalogue.index", str(folder), package)
    halves = (list(releases)[first::2] for first in (0, 1))
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda half: run_in("torch_env", session, *command, *half), halves))
