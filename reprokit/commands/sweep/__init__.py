"""`reprokit sweep`: run operators and their samples, in several layouts, down the stages."""
