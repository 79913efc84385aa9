"""Runs in every launcher: its machine's ports, devices, fork servers and attempts."""
