"""Observe the user's program, from inside its processes."""
