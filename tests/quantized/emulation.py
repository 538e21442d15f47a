"""The block-scaled matrix instructions, for a Hopper GPU. Triton emulates only MXFP8's."""

import triton
import triton.language as tl

from compat._backends.kernels.dequant import _decode_nvfp4


@triton.jit
def dot_scaled(a, a_scale, b, b_scale, acc, SCALE: tl.constexpr):
    if SCALE == "e8m0":
        acc = tl.dot_scaled(a, a_scale, "e4m3", b, b_scale, "e4m3", acc)
    else:
        left = _decode_nvfp4(a, a_scale, tl.bfloat16, True) * 256
        right = _decode_nvfp4(b.T, b_scale, tl.bfloat16, True) * 256
        acc = tl.dot(left, right.T, acc)
    return tl.inline_asm_elementwise("", "=f,0", [acc], tl.float32, True, 1)  # as `MUST_WAIT`
