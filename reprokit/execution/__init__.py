"""Warm, killable workers: the only place where a user's code or a candidate runs."""
