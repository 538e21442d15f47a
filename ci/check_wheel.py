"""Usage: check_wheel.py WHEEL. Fails unless it holds exactly the library's files, in 3 MB.

`backends/` ships through the link `compat/_backends`, which a build could drop without an error.
"""

import sys
import zipfile
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[1]
MAX_BYTES = 3_000_000
INSTALLED_AS = {"compat": "compat", "backends": "compat/_backends"}

expected = {
    f"{package}/{path.relative_to(CHECKOUT / folder).as_posix()}"
    for folder, package in INSTALLED_AS.items()
    for path in (CHECKOUT / folder).rglob("*")
    if path.is_file() and "__pycache__" not in path.parts and not path.name.startswith(".")
}
with zipfile.ZipFile(sys.argv[1]) as wheel:
    shipped = {name for name in wheel.namelist() if ".dist-info/" not in name}
if shipped != expected:
    sys.exit(f"Missing: {sorted(expected - shipped)}\nUnexpected: {sorted(shipped - expected)}")
size = Path(sys.argv[1]).stat().st_size
if size >= MAX_BYTES:
    sys.exit(f"The wheel has {size:,} bytes, and must stay under {MAX_BYTES:,}.")
print(f"The wheel has all {len(shipped)} files, in {size:,} bytes.")
