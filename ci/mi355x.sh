#!/usr/bin/env bash
# For an MI355X runner. Usage: mi355x.sh [IMAGE]. With no image, tests the active environment.
set -euo pipefail
here=$(dirname "$0")
# AMD's TE offers MXFP8 only when asked, and is reported to take minutes over some of its kernels.
export VENDOR=rocm NVTE_ROCM_ENABLE_MXFP8=1 SECONDS_A_CASE=${SECONDS_A_CASE:-900}
if [ $# -eq 0 ]; then
  exec "$here/gpu-tests.sh"
fi
flags=(--device /dev/kfd --device /dev/dri --security-opt seccomp=unconfined)
# Groups go by number, since the image may not know the host's names for them.
groups=$(stat -c %g /dev/kfd /dev/dri/* | sort -u)
for group in $groups; do
  flags+=(--group-add "$group")
done
exec "$here/in-container.sh" "$1" "${flags[@]}" \
  --env HIP_VISIBLE_DEVICES --env NVTE_ROCM_ENABLE_MXFP8
