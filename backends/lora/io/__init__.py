"""Adapter files in PEFT's format. The entry points are in saving.py and loading.py."""
