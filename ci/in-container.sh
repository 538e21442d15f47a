#!/usr/bin/env bash
# Usage: in-container.sh VENDOR IMAGE [docker options]. Runs the GPU tests in a vendor's image.
set -euo pipefail
vendor=$1 image=$2
shift 2
checkout=$(cd "$(dirname "$0")/.." && pwd)

# The image's torch satisfies the extras, so pip replaces neither it nor TE.
exec docker run --rm --shm-size 16g --volume "$checkout:/checkout:ro" --env "VENDOR=$vendor" \
  "$@" "$image" timeout 1h bash -ec '
    cp -a /checkout /tmp/te-compat && cd /tmp/te-compat
    python3 -m pip install --quiet ".[hf,test]"
    python3 -m compat doctor
    ci/gpu-tests.sh'
