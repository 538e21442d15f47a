"""All Triton code. `launch` and `configs` alone can be imported without Triton."""
