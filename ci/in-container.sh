#!/usr/bin/env bash
# Usage: in-container.sh IMAGE [docker options]. Runs gpu-tests.sh there for at most $MINUTES.
set -euo pipefail
image=$1
shift
cd "$(dirname "$0")/.."
reports=$(realpath -m "${REPORTS:-reports}")
mkdir -p "$reports"

# The image's torch satisfies the extras, so pip replaces neither it nor TE. The reports go back to
# their folder's owner, or the runner could not clean up.
exec docker run --rm --init --shm-size 16g --ulimit memlock=-1 \
  --volume "$PWD:/checkout:ro" --volume "$reports:/reports" --env REPORTS=/reports \
  --env VENDOR --env WORKERS --env SECONDS_A_CASE "$@" "$image" \
  timeout --kill-after 1m "${MINUTES:-120}m" bash -ec '
    trap "chown -R --reference=/reports /reports" EXIT
    cp -a /checkout /tmp/te-compat && cd /tmp/te-compat
    python3 -m pip install --quiet ".[hf,test]"
    python3 -m compat doctor || true  # for the log; what is fatal fails below
    ci/gpu-tests.sh'
