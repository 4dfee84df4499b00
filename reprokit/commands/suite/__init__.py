"""`pytest --reprokit`: check the compiled calls of a test suite."""
