"""What is known about each release, and how to reach it on the one that is installed."""
