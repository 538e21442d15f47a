"""One file a topic: its operands, its reference, and then its cases."""
