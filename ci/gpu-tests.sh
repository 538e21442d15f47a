#!/usr/bin/env bash
# The selftest and then the GPU tests, on the active environment's torch and Transformer Engine.
# Arguments go to pytest, and results to $REPORTS. Fails, instead of skipping, without a working TE.
set -euo pipefail
cd "$(dirname "$0")/.."
reports=${REPORTS:-reports} limit=${SECONDS_A_CASE:-300} workers=${WORKERS:-8}
export OMP_NUM_THREADS=1 PYTHONPATH="$PWD${PYTHONPATH:+:$PYTHONPATH}"

built_for=$(python3 - <<'PYTHON' | tail -n 1
import compat

te = compat.probe().te
if te.state != "ready":
    raise SystemExit(f"Transformer Engine is {te.state}. `compat doctor` says more.")
print(te.vendor)
PYTHON
)

status=0
python3 -m compat selftest --require "${VENDOR:-$built_for}" --report "$reports" \
  --timeout "$limit" --jobs "$workers" || status=1
# Only the thread method can end a test that hangs in native code, as hipBLASLt is known to.
python3 -m pytest -q -m "(gpu or te) and not hub" -n "$workers" --junitxml "$reports/tests.xml" \
  --timeout "$((2 * limit))" --timeout-method thread "$@" || status=1
exit "$status"
