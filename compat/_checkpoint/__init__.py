"""Reading, writing and restoring a model's state, and recomputing its activations."""
