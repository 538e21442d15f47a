"""Finding the units that FSDP2 needs, and applying them."""
