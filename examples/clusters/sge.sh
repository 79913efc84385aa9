#!/bin/bash
# From the repository's root, with its environment active: qsub examples/clusters/sge.sh
# `mpi` is the name of your site's parallel environment.
#$ -pe mpi 4
#$ -cwd
#$ -V
#$ -j y

mpirun -n "$NSLOTS" "$(command -v python)" examples/all_reduce/train.py -m hydra/launcher=ddp \
    hydra.sweep.dir="multirun/sge-$JOB_ID" scale=1,10
