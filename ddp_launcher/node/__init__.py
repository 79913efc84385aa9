"""Runs in every launcher: its machine's ports, devices, templates and attempts."""
