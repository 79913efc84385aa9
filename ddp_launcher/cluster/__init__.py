"""Runs in every launcher: how they find each other and talk."""
