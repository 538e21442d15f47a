"""The block-scaled matrix instructions, for a Hopper GPU. Triton emulates only MXFP8's."""

import triton
import triton.language as tl

from compat._backends.kernels.dequant_gemm import _decode_nvfp4


@triton.jit
def dot_scaled(a, of_a, b, of_b, total, SCALE: tl.constexpr):
    if SCALE == "e8m0":
        total = tl.dot_scaled(a, of_a, "e4m3", b, of_b, "e4m3", total)
    else:
        left = _decode_nvfp4(a, of_a, tl.bfloat16, True) * 256
        right = _decode_nvfp4(b.T, of_b, tl.bfloat16, True) * 256
        total = tl.dot(left, right.T, total)
    return tl.inline_asm_elementwise("", "=f,0", [total], tl.float32, True, 1)  # as `MUST_WAIT`
