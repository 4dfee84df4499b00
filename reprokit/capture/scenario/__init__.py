"""Write calls of the program as a scenario: the objects that they reach, the calls, and what changed in between."""
