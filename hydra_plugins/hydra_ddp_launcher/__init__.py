"""What Hydra discovers. Every Hydra app imports this package, so it stays light."""
