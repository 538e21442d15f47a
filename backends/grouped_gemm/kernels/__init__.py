"""Our Triton kernels. Importing any module here other than `tiles` imports Triton."""
