"""Quantized expert weights: the tensor that holds them, its operators, and its GEMM."""
