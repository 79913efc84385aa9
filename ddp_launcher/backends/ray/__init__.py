"""`hydra/launcher=ddp_ray`: Ray grants the resources, and an actor on each node runs the ranks. It imports Ray."""
