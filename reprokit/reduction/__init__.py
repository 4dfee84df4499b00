"""Make a failing case smaller. Passes propose edits; the reducer alone decides."""
