"""The package that broke an import is the one that is blamed, and the remedy changes it."""

import json
import shutil
import subprocess

import pytest

from tests.environment.test_doctor import add_torch, doctor
from tests.environment.test_probe import H100, META
from tools.te_installs import write_metadata

needs_compiler = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
# c10::Error's constructor, as an extension that was compiled for another torch asks for it.
TORCH_SYMBOL = "_ZN3c105ErrorC2ENS_14SourceLocationESs"
CORE = "transformer_engine/wheel_lib/libtransformer_engine.so"
LOAD_CORE = f"import ctypes, os; ctypes.CDLL(os.path.abspath('{CORE}'))"


def compile_library(machine, path, source, *flags):
    file = machine.site / path
    file.parent.mkdir(parents=True, exist_ok=True)
    command = ["cc", "-shared", "-fPIC", f"-Wl,-soname,{file.name}", "-o", file, "-xc", "-"]
    subprocess.run([*command, "-xnone", *flags], input=source, text=True, check=True)
    return file


def calling(symbol):
    return f"int {symbol}(void); int (*use)(void) = {symbol};"


def follow(machine, remedy):
    """Runs a remedy that exports variables in a real shell, and keeps them."""
    script = f"{remedy}\nenv -0"
    printed = subprocess.check_output(["/bin/sh", "-c", script], env=machine.variables, text=True)
    machine.variables = dict(line.split("=", 1) for line in printed.split("\0") if line)


def package(machine, name):
    code = f"""
        import dataclasses, json
        from compat._environment.packages import load_package
        print(json.dumps(dataclasses.asdict(load_package({name!r})), default=str))
    """
    return json.loads(machine.output_of(code))


@needs_compiler
def test_flash_attn_built_for_another_torch(machine):
    machine.add_torch()
    machine.add_te(pytorch="from flash_attn_2_cuda import varlen_bwd")
    compile_library(machine, "flash_attn_2_cuda.so", calling(TORCH_SYMBOL))
    machine.install("flash_attn", "2.8.3+cu12torch2.8", {"flash_attn_2_cuda.so": None})
    te = machine.probe()["te"]
    assert te["problem"].startswith("It imports flash-attn 2.8.3+cu12torch2.8, which was compiled")
    assert te["remedy"] == (
        "FLASH_ATTENTION_FORCE_BUILD=TRUE pip install --no-build-isolation --force-reinstall "
        "--no-deps --no-cache-dir --no-binary flash-attn flash-attn==2.8.3"
        "  # or, if you do not use it: pip uninstall flash-attn"
    )


@pytest.mark.slow
@needs_compiler
@pytest.mark.parametrize("has_source", [True, False])
def test_an_extension_that_crashes_while_it_loads(machine, has_source):
    add_torch(machine)
    machine.add_te(pytorch="import fast_kernels")
    if not has_source:
        machine.strip_source("transformer_engine")
    source = "void abort(void); __attribute__((constructor)) void start(void) { abort(); }"
    compile_library(machine, "fast_kernels.so", source)
    machine.install("kernel_pack", "1.0", {"fast_kernels.so": None})
    (finding,) = doctor(machine)[1]["findings"]
    assert finding["problem"].startswith("It imports kernel-pack 1.0, which fails (it crashed")
    assert "transformer-engine" not in finding["remedy"]


@pytest.mark.slow
def test_a_package_that_hangs_inside_tes_import(machine):
    add_torch(machine)
    machine.add_te(pytorch="import profiler")
    machine.add_package("profiler", "1.0", "import time; time.sleep(600)")
    (finding,) = doctor(machine, "--timeout", "5")[1]["findings"]
    assert finding["problem"].startswith("It imports profiler 1.0, which does not finish")


def test_names_that_only_look_like_a_package_are_not_blamed(machine):
    files = {
        "peft/__init__.py": "from . import transformer_engine",
        "peft/transformer_engine.py": "raise OSError('/usr/lib/libfoo.so.1: undefined symbol: x')",
    }
    machine.install("peft", "0.22.0", files)
    assert package(machine, "peft")["remedy"] == 'pip install --upgrade "peft>0.22.0"'


def test_torchvision_for_another_torch_behind_a_lazy_import(machine):
    machine.add_torch()
    machine.write(
        "torch/library.py", "def fake(op): raise RuntimeError(f'operator {op} does not exist')"
    )
    vision = {"torchvision/__init__.py": "import torch.library as L; L.fake('torchvision::nms')"}
    machine.install("torchvision", "0.23.0", vision, ["torch==2.8.0"])
    lazy = """
        def __getattr__(name):
            try:
                import torchvision
            except RuntimeError as error:
                raise ModuleNotFoundError(f"Could not import module '{name}'.") from error
    """
    machine.add_package("transformers", "5.27.1", lazy)
    machine.add_package("peft", "0.22.0", "import transformers; transformers.PreTrainedModel")
    peft = package(machine, "peft")
    assert peft["problem"].startswith("It imports torchvision 0.23.0, which was compiled for")
    assert 'pip install torchvision "torch==2.11.0"' in peft["remedy"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "requirement", "remedy"),
    [
        (
            "from transformers import HybridCache",
            "transformers",
            'pip install --upgrade "peft>0.17.1"',
        ),
        ("import transformers.gone", "transformers", 'pip install --upgrade "peft>0.17.1"'),
        (
            "import transformers; transformers.Gone",
            "transformers",
            'pip install --upgrade "peft>0.17.1"',
        ),
        ("from transformers import New", "transformers>=6", 'pip install "transformers>=6"'),
    ],
)
def test_peft_beside_a_transformers_that_lacks_a_name(machine, source, requirement, remedy):
    machine.install("transformers", "5.27.1", {"transformers/__init__.py": ""})
    machine.install("peft", "0.17.1", {"peft/__init__.py": source}, [requirement])
    (finding,) = doctor(machine)[1]["findings"]
    assert "transformers 5.27.1" in finding["problem"]
    assert finding["remedy"].startswith(remedy)
    assert "==0.17.1" not in finding["remedy"]


def test_only_a_damaged_package_is_reinstalled(machine):
    files = {"peft/__init__.py": "from . import model", "peft/model.py": "raise ValueError('no')"}
    machine.install("peft", "0.22.0", files)
    assert package(machine, "peft")["remedy"] == 'pip install --upgrade "peft>0.22.0"'
    (machine.site / "peft/model.py").unlink()
    peft = package(machine, "peft")
    assert "missing or altered file, peft/model.py" in peft["problem"]
    assert "--force-reinstall --no-deps peft==0.22.0" in peft["remedy"]


def test_a_package_that_was_stripped_to_bytecode_is_not_damaged(machine):
    files = {"peft/__init__.py": "from . import model", "peft/model.py": "raise ValueError('no')"}
    machine.install("peft", "0.22.0", files)
    machine.strip_source("peft")
    assert package(machine, "peft")["remedy"] == 'pip install --upgrade "peft>0.22.0"'


def test_amds_fork_is_recognized_from_its_bytecode(machine):
    machine.add_te(names=[META], common="raise OSError\nte_rocm_build = 1")
    machine.strip_source("transformer_engine")
    assert machine.probe()["te"]["vendor"] == "rocm"


def test_a_missing_module_is_installed_by_its_distributions_name(machine):
    machine.install("peft", "0.22.0", {"peft/__init__.py": "import yaml"}, ["PyYAML>=5"])
    assert package(machine, "peft")["remedy"] == 'pip install "pyyaml>=5"'
    machine.install("PyYAML", "6.0", {"yaml.py": ""})
    (machine.site / "yaml.py").unlink()
    assert package(machine, "peft")["remedy"].endswith("--force-reinstall --no-deps pyyaml==6.0")


def test_a_requirement_that_the_error_names(machine):
    machine.install("tokenizers", "0.19.0", {"tokenizers.py": ""})
    files = {"transformers/__init__.py": "raise ImportError('tokenizers>=0.22 is required')"}
    machine.install("transformers", "5.0.0", files, ["numpy", "tokenizers>=0.22"])
    assert package(machine, "transformers")["remedy"] == 'pip install "tokenizers>=0.22"'


def test_a_users_file_that_hides_a_dependency(machine):
    machine.install("tokenizers", "0.23.0", {"tokenizers/__init__.py": "Tokenizer = 1"})
    machine.write("my work/tokenizers.py")
    code = "import sys; sys.path.insert(0, 'my work')\n"
    machine.add_package("transformers", "5.0.0", code + "from tokenizers import Tokenizer")
    broken = package(machine, "transformers")
    assert "my work/tokenizers.py in place of the installed tokenizers" in broken["problem"]
    subprocess.run(broken["remedy"], shell=True, check=True, cwd=machine.site)
    assert package(machine, "transformers")["state"] == "ready"


@needs_compiler
@pytest.mark.parametrize(
    "path",
    [
        "nvidia/cudnn/lib/libcudnn.so.9",
        "nvidia/cu13/lib/libcublas.so.13",
        "a toolkit/lib64/libcublas.so.13",
        "_rocm_sdk_libraries/lib/libhipblaslt.so.1",
    ],
)
def test_a_library_off_the_loaders_path_loads_after_the_remedy(machine, path):
    # A version that no real library has, so that the host's loader cannot find it.
    library = compile_library(machine, f"{path}99", "int entry(void) { return 0; }")
    machine.add_torch()
    machine.add_te(common=LOAD_CORE)
    compile_library(machine, CORE, calling("entry"), library)
    machine.variables = {"CUDA_HOME": str(machine.site / "a toolkit")}
    te = machine.probe()["te"]
    assert f"{library} is installed but off the loader's path" in te["problem"]
    follow(machine, te["remedy"])
    assert machine.probe()["te"]["state"] == "ready"


@pytest.mark.parametrize(("name", "variable"), [("cudnn", "CUDNN_HOME"), ("nvrtc", "CUDA_HOME")])
def test_a_library_that_te_searches_for_is_found_after_the_remedy(machine, name, variable):
    search = f"""
        import glob, os
        if not glob.glob(os.getenv("{variable}", "none") + "/**/lib{name}.so*", recursive=True):
            raise RuntimeError("{name} shared object not found.")
    """
    machine.add_torch()
    machine.add_te(common=search)
    machine.write(f"nvidia/{name}/lib/lib{name}.so.13")
    follow(machine, machine.probe()["te"]["remedy"])
    assert machine.probe()["te"]["state"] == "ready"


@needs_compiler
def test_an_old_cublas_that_hides_the_new_one(machine):
    name, symbol = "libcublasLt.so.1399", "cublasLtGroupedMatrixLayoutInit_internal"
    compile_library(machine, f"old/{name}", "int other;")
    new = compile_library(machine, f"nvidia/cu13/lib/{name}", f"int {symbol}(void) {{ return 0; }}")
    machine.install("nvidia_cublas", "13.4.0", {f"nvidia/cu13/lib/{name}": None})
    machine.add_torch()
    machine.add_te(common=f"import ctypes; ctypes.CDLL('{name}'); {LOAD_CORE}")
    compile_library(machine, CORE, calling(symbol), new)
    machine.variables = {"LD_LIBRARY_PATH": str(machine.site / "old")}
    te = machine.probe()["te"]
    assert f"nvidia-cublas 13.4.0 is installed, but {machine.site}/old/{name}" in te["problem"]
    follow(machine, te["remedy"])
    assert machine.probe()["te"]["state"] == "ready"


def test_a_library_that_its_wheel_has_lost_or_has_in_another_version(machine):
    machine.add_torch()
    machine.add_te(common="raise OSError('libcudnn.so.9: cannot open shared object file')")
    write_metadata(machine.site, "nvidia_cudnn_cu13", "9.13.0")
    assert machine.probe()["te"]["remedy"].endswith("--no-deps nvidia-cudnn-cu13==9.13.0")
    machine.write("nvidia/cudnn/lib/libcudnn.so.10")
    te = machine.probe()["te"]
    assert "built against libcudnn.so.9, and only" in te["problem"]
    assert "FORCE_BUILD" in te["remedy"]


def test_a_fork_counts_as_the_release_that_it_is_made_from(machine):
    add_torch(machine, "cuda", [H100])
    machine.add_te("0.1.0+te2.10.0", [META])
    status, report = doctor(machine)
    assert (status, report["te"]["version"]) == (0, "2.10.0+fork0.1.0")
    assert report["te"]["distributions"][0]["version"] == "0.1.0+te2.10.0"
    assert [fault for fault in report["faults"] if fault["summary"].startswith("in 2.10")]
    machine.write("transformer_engine/pytorch/__init__.py", "raise StopIteration")
    assert "github.com/NVIDIA" not in machine.probe()["te"]["remedy"]


@pytest.mark.parametrize("source", ["", "assert 0, 'Could not find `transformer-engine` PyPI'"])
def test_a_source_build_over_another_releases_wheels(machine, source):
    add_torch(machine)
    machine.add_te("2.9.0", [f"{META}_cu13", f"{META}_torch"], common=source)
    write_metadata(machine.site, META, "2.15.0.dev0+1a2b3c4")
    machine.write("my te/setup.py")
    origin = {"url": (machine.site / "my te").as_uri(), "dir_info": {}}
    machine.write(f"{META}-0.dist-info/direct_url.json", json.dumps(origin))
    (finding,) = doctor(machine)[1]["findings"]
    assert "a mix of different Transformer Engine builds" in finding["problem"]
    assert "2.15.0.dev0+1a2b3c4, transformer-engine-cu13 2.9.0" in finding["problem"]
    assert "-y transformer-engine transformer-engine-cu13 transformer-engine-t" in finding["remedy"]
    assert finding["remedy"].endswith(f"'{machine.site}/my te'")


def test_a_path_with_control_characters_is_shown_as_text(machine):
    add_torch(machine)
    machine.add_te(pytorch=r"raise OSError('/a\x1b[2J[red]:smile:\udcff.py')")
    done = machine.python("-m", "compat", "doctor")
    assert (done.returncode, done.stderr) == (1, "")
    assert r"/a\x1b[2J[red]:smile:\xff.py" in done.stdout


@needs_compiler
@pytest.mark.parametrize(("number", "is_faulty"), [(130100, True), (130801, False)])
def test_faults_of_the_loaded_cublas_are_shown_even_without_te(machine, number, is_faulty):
    source = f"int cublasLtGetVersion(void) {{ return {number}; }}"
    library = compile_library(machine, "libcublasLt.so.13", source)
    add_torch(machine, "cuda", [H100])
    with (machine.site / "torch/__init__.py").open("a") as torch:
        torch.write(f"import ctypes; ctypes.CDLL({str(library)!r})\n")
    done = machine.python("-m", "compat", "doctor")
    assert (done.returncode, "NVIDIA bug 6580689" in " ".join(done.stdout.split())) == (
        0,
        is_faulty,
    )
