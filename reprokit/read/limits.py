"""Limits on the size of what is parsed. Past them the readers refuse; below them their work is linear."""

MAX_FILE_BYTES = 2**30
MAX_STATEMENT_CHARS = 2**24
MAX_NODES = 500_000
MAX_NESTING = 32  # of subgraphs, and of the expressions in one statement
MAX_RANK = 64
