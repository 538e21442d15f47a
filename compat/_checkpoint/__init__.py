"""Reads, saves and loads checkpoints, and makes a TE model's state dict portable."""
