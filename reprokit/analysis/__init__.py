"""Closer looks at a verdict: which graph is at fault, where the error starts, and what each stage made."""
