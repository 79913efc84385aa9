"""`hydra/launcher=ddp_slurm`: asking Slurm for allocations. Inside one, launchers are peers under srun as ever."""
