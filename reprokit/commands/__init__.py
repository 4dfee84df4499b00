"""One module for each command, and the Python API. These run in the supervisor."""
