"""Grouped matrix products: one contract, one dispatcher, one file a backend."""
