"""Runs in a rank: imports the script and calls the task."""
