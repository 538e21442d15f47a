"""What each release of Transformer Engine, transformers and PEFT defines. `tools` writes it."""
