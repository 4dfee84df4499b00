"""The worker's part of a sweep: operators and their samples."""
