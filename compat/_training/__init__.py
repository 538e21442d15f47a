"""FSDP2 units and activation recomputation."""
