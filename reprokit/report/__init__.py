"""The result of a command, and the forms in which people and scripts read it."""
