"""Which commit, torch version or compiler pass broke it: one search, and three kinds of points."""
