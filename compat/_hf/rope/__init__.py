"""RoPE parameters, in one form on every release."""
