"""Runs custom code that was written for transformers 4 on transformers 5."""
