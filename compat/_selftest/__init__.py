"""`compat selftest`. The test suite runs the same cases, and builds on the same fixtures."""
