"""Errors, handles, atomic writes, module walking and torch's private API."""
