"""The launcher's side of a Hydra app: connecting the parts of a sweep, composing its jobs, and `launch()`."""
