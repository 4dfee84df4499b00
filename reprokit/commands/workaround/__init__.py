"""Find the narrowest change to the user's program that avoids a failure."""
