"""`reprokit sweep`: operators and their samples, in several layouts, down the stages."""
