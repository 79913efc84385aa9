"""Processes, signals, sockets and imports: what Python's standard library lacks."""
