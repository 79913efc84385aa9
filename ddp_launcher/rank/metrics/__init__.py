"""`log_metrics`, and the pruning that follows from it."""
