"""Inside PEFT: our LoRA layers for TE's modules, and its own LoRA on our kernels."""
