#!/usr/bin/env bash
# For an H100 runner. Usage: h100.sh [IMAGE]. With no image, tests the active environment.
set -euo pipefail
here=$(dirname "$0")
if [ $# -eq 0 ]; then
  VENDOR=cuda exec "$here/gpu-tests.sh"
fi
exec "$here/in-container.sh" cuda "$1" --gpus all
