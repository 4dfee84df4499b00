"""What a worker process does: run a stage, observe it, and judge its numbers."""
