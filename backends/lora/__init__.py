"""LoRA on linear layers, patched in place, and adapter files in PEFT's format."""
