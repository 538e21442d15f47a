"""What differs between releases of transformers and PEFT."""
