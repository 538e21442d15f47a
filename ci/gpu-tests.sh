#!/usr/bin/env bash
# The GPU tests, on the active environment's torch and Transformer Engine. Arguments go to pytest.
# Fails, instead of skipping them all, unless TE works and is built for the GPU (and for $VENDOR).
set -euo pipefail
cd "$(dirname "$0")/.."

python3 - <<'PYTHON'
import os
import compat

report = compat.probe()
vendor = os.environ.get("VENDOR") or report.te.vendor
if not (report.te.state == "ready" and report.gpus and report.gpus[0].vendor == report.te.vendor == vendor):
    raise SystemExit(f"Needs a GPU and a working TE for {vendor}; found {report.gpus} and {report.te}")
print(report.gpus[0].name, "with Transformer Engine", report.te.version)
PYTHON

# Only the thread method can end a test that hangs in native code, as hipBLASLt is known to.
OMP_NUM_THREADS=1 PYTHONPATH="$PWD${PYTHONPATH:+:$PYTHONPATH}" python3 -m pytest -q \
  -m "(gpu or te) and not hub" -n "${WORKERS:-8}" --timeout-method thread "$@"
