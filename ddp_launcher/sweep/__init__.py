"""Runs in the leading launcher: composes, places, watches and records the jobs."""
