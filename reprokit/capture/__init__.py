"""Turn live objects into cases, in a worker or inside the user's program."""
