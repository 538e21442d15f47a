"""Transformer Engine's tensors, weights, recipes and FP8 state."""
