"""Every patch and private name of Hydra, OmegaConf, torch and the libraries around them. Each use has a guard."""
