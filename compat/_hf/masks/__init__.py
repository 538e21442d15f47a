"""Which mask each decoder layer takes, and building it."""
