"""What the supervisor, the workers and the user's program exchange. Nothing here imports torch."""
