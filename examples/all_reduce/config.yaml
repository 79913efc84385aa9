defaults:
  - _self_
  - override hydra/launcher: ddp

scale: 1

hydra:
  launcher:
    devices_per_rank: 0 # a CPU job, also on a machine with GPUs
