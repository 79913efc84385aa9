"""Calling the user's task as Hydra would, with one config on all ranks, and packing what comes of it."""
