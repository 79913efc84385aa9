"""What we need from Hydra and OmegaConf beyond their public API."""
