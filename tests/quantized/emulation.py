"""Blackwell's NVFP4 instruction for other GPUs. Triton emulates only MXFP8's."""

import triton
import triton.language as tl

from compat._backends.quantized.kernels.decoding import _decoded


@triton.jit
def dot_nvfp4(a, of_a, b, of_b, total):
    left = _decoded(a, of_a, tl.bfloat16, "nvfp4", True) * 256
    right = _decoded(b.T, of_b, tl.bfloat16, "nvfp4", True) * 256
    return tl.dot(left, right.T, total)
