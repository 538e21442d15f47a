"""Our Triton kernels. Only `tiles` and `launching` can be imported without Triton."""
