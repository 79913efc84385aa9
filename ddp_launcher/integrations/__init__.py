"""Callbacks that pass what a framework logs on to `ddp_launcher.log_metrics`."""
