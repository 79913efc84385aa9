"""Hydra's side of a sweep: from the launcher's `setup()` and `launch()` to the results that it gets back."""
