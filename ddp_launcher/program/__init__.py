"""Capturing the user's program as a value, and loading it again in a rank."""
