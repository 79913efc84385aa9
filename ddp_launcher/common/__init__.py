"""Helpers that several kinds of process share."""
