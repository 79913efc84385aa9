"""Runs in a template: imports libraries once, then forks a warden for each attempt."""
