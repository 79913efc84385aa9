"""`hydra/launcher=ddp_slurm`: asking Slurm for allocations. Inside each, srun starts the launchers as peers."""
