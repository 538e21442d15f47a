"""The block-scaled matrix instructions, for a Hopper GPU. Triton emulates only MXFP8's."""

import triton
import triton.language as tl

from compat._backends.kernels.dequant_gemm import _decoded


@triton.jit
def dot_scaled(a, of_a, b, of_b, total, FORMAT: tl.constexpr):
    if FORMAT == "mxfp8":
        total = tl.dot_scaled(a, of_a, "e4m3", b, of_b, "e4m3", total)
    else:
        left = _decoded(a, of_a, tl.bfloat16, "nvfp4", True) * 256
        right = _decoded(b.T, of_b, tl.bfloat16, "nvfp4", True) * 256
        total = tl.dot(left, right.T, total)
    return tl.inline_asm_elementwise("", "=f,0", [total], tl.float32, True, 1)  # as `MUST_WAIT`
