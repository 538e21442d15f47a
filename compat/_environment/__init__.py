"""What is installed: packages, the Transformer Engine build, GPUs."""
