"""torch.distributed's store and process group, as launchers and ranks both use them."""
