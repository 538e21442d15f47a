"""The fused block's Triton kernels. Every operand is contiguous and aligned."""
