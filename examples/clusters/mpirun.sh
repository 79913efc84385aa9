#!/bin/bash
# From the repository's root, with its environment active: examples/clusters/mpirun.sh node1 node2

# Python goes by its full path, since Open MPI does not pass PATH on to other hosts.
mpirun -n 4 -host "$1:2,$2:2" "$(command -v python)" examples/all_reduce/train.py -m hydra/launcher=ddp scale=1,10
