"""Hydra's side of a sweep: setup, composing, `launch()` and results."""
