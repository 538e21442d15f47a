#!/usr/bin/env bash
# For an H100 runner. Usage: h100.sh [IMAGE]. With no image, tests the active environment.
set -euo pipefail
here=$(dirname "$0")
export VENDOR=cuda
if [ $# -eq 0 ]; then
  exec "$here/gpu-tests.sh"
fi
# The matrix names NVIDIA's images without a registry, since runners often pull from a mirror.
exec "$here/in-container.sh" "${NGC_REGISTRY:+$NGC_REGISTRY/}$1" --gpus all
