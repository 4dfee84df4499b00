"""Cases, graphs and divergences as plain data. Nothing here imports torch."""
