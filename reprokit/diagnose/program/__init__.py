"""Run the user's program once, and put every question to what it has recorded."""
