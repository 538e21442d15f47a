"""The block-scaled matrix instructions, for a Hopper GPU. Triton emulates only E8M0 scales."""

import triton
import triton.language as tl

from compat._backends.kernels.decoders import _nibbles
from compat._backends.kernels.mainloops import _dot_scaled


@triton.jit
def _nvfp4(qdata, scales):
    factors = scales.to(tl.float8e4nv, bitcast=True).to(tl.float32)[:, :, None]
    pairs = qdata.reshape(scales.shape[0], scales.shape[1], 8).to(tl.int32)
    values = tl.join(_nibbles(pairs, 0, "e2m1") * factors, _nibbles(pairs, 4, "e2m1") * factors)
    return values.to(tl.bfloat16).reshape(qdata.shape[0], 2 * qdata.shape[1])


@triton.jit
def dot_scaled(a, a_scale, b, b_scale, acc, SCALE: tl.constexpr):
    if SCALE == "e8m0":
        acc = _dot_scaled(a, a_scale, b, b_scale, acc, SCALE)
    else:
        acc = tl.dot(_nvfp4(a, a_scale), _nvfp4(b.T, b_scale).T, acc)
    return tl.inline_asm_elementwise("", "=f,0", [acc], tl.float32, True, 1)  # as `MUST_WAIT`
