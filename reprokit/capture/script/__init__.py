"""The ways into the user's program: each starts a recorder there, and lets it describe what it sees as cases."""
