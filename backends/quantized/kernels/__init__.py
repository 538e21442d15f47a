"""Triton kernels for quantised weights."""
