"""The grouped GEMM: one contract, one dispatcher, one file for each backend."""
