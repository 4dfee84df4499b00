"""Find the commit, the torch version or the compiler pass that introduced a failure."""
