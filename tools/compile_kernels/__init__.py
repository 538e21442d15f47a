"""Compiles the Triton kernels for each GPU, with no GPU, as dispatch would launch them."""
