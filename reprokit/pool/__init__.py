"""Start, ask and end workers. This is the supervisor's end of their connection."""
