"""Carry the user's own source into a case."""
