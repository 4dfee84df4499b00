"""List what compilation costs a program, measure it, and test remedies."""
