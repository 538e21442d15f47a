"""LoRA on torch's, TE's and transformers' layers, patched in place, and its files."""
