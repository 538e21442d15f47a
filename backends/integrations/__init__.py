"""One file or folder for each framework that we plug into."""
