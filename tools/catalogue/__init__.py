"""Writes the catalogue in `compat/_registry/catalogue/` from real wheels, importing none."""
