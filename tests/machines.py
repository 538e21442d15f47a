"""Small made-up installs, each looked at by a new interpreter that sees nothing else."""

import compileall
import json
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from textwrap import dedent

from tools.te_installs import write_metadata

BASE_INSTALL = ("compat", "packaging", "rich", "pygments", "markdown_it", "mdurl", "tomli")
CUDA_PARTS = ("transformer_engine", "transformer_engine_cu13", "transformer_engine_torch")
NO_TUNING_FILE = "/dev/null/tuning.json"


class Machine:
    def __init__(self, site):
        self.site = site
        self.variables = {}  # of its environment
        for name in filter(find_spec, BASE_INSTALL):
            (site / name).symlink_to(Path(find_spec(name).origin).parent)

    def write(self, path, source=""):
        (self.site / path).parent.mkdir(parents=True, exist_ok=True)
        (self.site / path).write_text(dedent(source))

    def add_package(self, name, version, source=""):
        self.write(f"{name}/__init__.py", source)
        write_metadata(self.site, name, version)

    def install(self, name, version, files, requires=()):
        """Writes the files as pip would, with a record of them and the requirements."""
        write_metadata(self.site, name, version)
        info = self.site / f"{name}-0.dist-info"
        with (info / "METADATA").open("a") as fields:
            fields.writelines(f"Requires-Dist: {requirement}\n" for requirement in requires)
        for path, source in files.items():
            if source is not None:
                self.write(path, source)
        sizes = ((path, (self.site / path).stat().st_size) for path in files)
        (info / "RECORD").write_text("".join(f"{path},,{size}\n" for path, size in sizes))

    def add_torch(self, vendor="cuda", gpus=()):
        """All of torch that the probe reads."""
        version = {"cuda": "2.11.0+cu130", "rocm": "2.12.0+rocm7.2", None: "2.13.0+cpu"}[vendor]
        source = f"""
            from types import SimpleNamespace as Record
            __version__ = {version!r}
            version = Record(cuda={vendor == "cuda"}, hip={vendor == "rocm"})
            __config__ = Record(show=lambda: "BLAS_INFO=mkl, BUILD_TYPE=Release")
            gpus = [Record(**gpu) for gpu in {list(gpus)!r}]
            cuda = Record(device_count=gpus.__len__, get_device_properties=gpus.__getitem__)
            cuda.current_device = lambda: 0
        """
        self.add_package("torch", version.partition("+")[0], source)

    def add_te(self, version="2.21.0", names=CUDA_PARTS, common="", pytorch="", core=True):
        """Like the real one, its top package swallows its subpackage's ImportError."""
        top = """
            from . import common
            try:
                from . import pytorch
            except ImportError:
                pass
        """
        self.write("transformer_engine/__init__.py", top)
        self.write("transformer_engine/common/__init__.py", common)
        self.write("transformer_engine/pytorch/__init__.py", pytorch)
        if core:
            self.write("transformer_engine/wheel_lib/libtransformer_engine.so")
        for name in names:
            write_metadata(self.site, name, version)

    def strip_source(self, package):
        """Leaves only the package's .pyc files, as some container images do."""
        assert compileall.compile_dir(self.site / package, quiet=1, legacy=True)
        for file in list((self.site / package).rglob("*.py")):
            file.unlink()

    def python(self, *arguments):
        defaults = {"PYTHONPATH": str(self.site), "PATH": str(self.site / "bin"), "COLUMNS": "200"}
        defaults["COMPAT_TUNING_FILE"] = NO_TUNING_FILE
        return subprocess.run(
            [sys.executable, "-S", *arguments],
            cwd=self.site,
            env=defaults | self.variables,
            capture_output=True,
            text=True,
            timeout=120,
        )

    def output_of(self, code):
        done = self.python("-c", "import compat\n" + dedent(code))
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def probe(self):
        code = """
            import dataclasses, json
            from compat._environment import libraries
            libraries._SYSTEM_ROOTS = ()  # the host's own toolkits
            report = compat.probe()
            fields = {**dataclasses.asdict(report), "fingerprint": report.fingerprint}
            print(json.dumps(fields, default=str))
        """
        return json.loads(self.output_of(code))
