#!/usr/bin/env bash
# For an MI355X runner. Usage: mi355x.sh [IMAGE]. With no image, tests the active environment.
set -euo pipefail
here=$(dirname "$0")
if [ $# -eq 0 ]; then
  VENDOR=rocm exec "$here/gpu-tests.sh"
fi
# Groups go by number, since the image may not know the host's names for them.
exec "$here/in-container.sh" rocm "$1" --device /dev/kfd --device /dev/dri \
  --group-add "$(stat -c %g /dev/kfd)" --group-add "$(getent group video | cut -d: -f3)" \
  --security-opt seccomp=unconfined --env HIP_VISIBLE_DEVICES
