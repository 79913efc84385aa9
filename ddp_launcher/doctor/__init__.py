"""`hydra-ddp doctor`: a small real sweep on the user's machine, and what it shows."""
