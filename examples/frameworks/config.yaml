# For each example here: python examples/frameworks/NAME.py -m lr=0.1,0.01
defaults:
  - _self_
  - override hydra/launcher: ddp

lr: 0.1

hydra:
  launcher:
    nproc_per_node: 2
    devices_per_rank: 0 # runs anywhere; 1 gives each rank a GPU
