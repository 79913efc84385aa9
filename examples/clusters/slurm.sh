#!/bin/bash
# From the repository's root, with its environment active: sbatch examples/clusters/slurm.sh
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=2
#SBATCH --requeue
# With GPUs, add --gpus-per-node=2 and hydra.launcher.devices_per_rank=1.

# A requeued job keeps its id, so it finds its folder again and skips the jobs that are done.
srun python examples/all_reduce/train.py -m hydra/launcher=ddp \
    hydra.sweep.dir="multirun/slurm-$SLURM_JOB_ID" hydra.launcher.resume=true scale=1,10
