"""The launcher's side of `hydra-ddp run` and `run_in_ranks=script`, where each rank runs the whole script."""
