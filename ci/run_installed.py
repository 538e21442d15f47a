"""Runs pytest on the installed package, in a temporary folder that has a user's own `backends/`."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[1]

with tempfile.TemporaryDirectory() as folder:
    for name in ("benchmarks", "ci", "docs", "examples", "tests", "tools"):
        shutil.copytree(CHECKOUT / name, Path(folder, name))
    for path in (CHECKOUT / "pyproject.toml", *CHECKOUT.glob("*.md")):
        shutil.copy(path, folder)
    Path(folder, "backends").mkdir()
    Path(folder, "backends/__init__.py").write_text("raise ImportError('not te-compat')\n")
    sys.exit(subprocess.call([sys.executable, "-m", "pytest", *sys.argv[1:]], cwd=folder))
