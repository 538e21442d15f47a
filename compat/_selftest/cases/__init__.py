"""What must hold on every GPU, one suite a file."""
