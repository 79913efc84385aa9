"""A running sweep, for its two clients: Hydra's `launch()` and the search. Nothing here uses Hydra."""
