"""The only code that uses Hydra's or OmegaConf's private names. Each use has a guard."""
