"""Our LoRA layers for TE's modules, inside PEFT."""
