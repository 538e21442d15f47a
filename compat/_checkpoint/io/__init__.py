"""The containers and encodings of checkpoint files."""
