"""The file formats of checkpoints. `opening.open_checkpoint` reads any of them."""
