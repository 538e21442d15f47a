"""Quantization formats: one descriptor each, reference encode and decode, and scale layouts."""
