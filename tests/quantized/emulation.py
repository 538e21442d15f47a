"""The block-scaled matrix instructions, for a Hopper GPU. Triton emulates only E8M0 scales."""

import triton
import triton.language as tl

from compat._backends.kernels.decoders import decode
from compat._backends.kernels.mainloops import _dot_scaled


@triton.jit
def _nvfp4(qdata, scales):
    factors = scales.to(tl.float8e4nv, bitcast=True).to(tl.float32)
    return decode(qdata, factors, tl.bfloat16, "e2m1", True)


@triton.jit
def dot_scaled(a, a_scale, b, b_scale, acc, SCALE: tl.constexpr):
    if SCALE == "e8m0":
        acc = _dot_scaled(a, a_scale, b, b_scale, acc, SCALE)
    else:
        acc = tl.dot(_nvfp4(a, a_scale), _nvfp4(b.T, b_scale).T, acc)
    return tl.inline_asm_elementwise("", "=f,0", [acc], tl.float32, True, 1)  # as `MUST_WAIT`
