"""The part of reading a printed graph that needs torch."""
