"""Decide whether two results differ by more than rounding."""
