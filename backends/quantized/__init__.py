"""Expert weights in FP8, MXFP8 and NVFP4: making them, holding them, and their kernels."""
