"""Watching the user's code from inside its rank: where it waits, and which files it uses."""
