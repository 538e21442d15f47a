"""The computation, chosen through the registry. Always imported as `compat._backends`."""
