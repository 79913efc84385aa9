"""Runs in a warden: the parent of one attempt's ranks on one node."""
