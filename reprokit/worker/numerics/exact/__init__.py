"""Comparisons in which rounding does not pile up: graph against graph in float64, and each kernel against its ops."""
