"""Make a failing case smaller, in the supervisor. Passes propose edits; the reducer alone decides."""
