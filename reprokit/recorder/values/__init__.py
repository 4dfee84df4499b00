"""Read live tensors, objects and exceptions. Workers read their replays with the same code, so the two compare."""
