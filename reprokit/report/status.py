"""Exit statuses. Scripts depend on them."""

NO_DIVERGENCE, DIVERGES, NOTHING_TO_MINIFY, CANNOT_TEST, INTERRUPTED = 0, 1, 3, 125, 130
