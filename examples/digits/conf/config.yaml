defaults:
  - _self_
  - model: mlp
  - optimizer: adam
  - override hydra/launcher: ddp

seed: 0
epochs: 10
batch_size: 32

hydra:
  launcher:
    nproc_per_node: 2
    devices_per_rank: 0 # runs anywhere; 1 gives each rank a GPU
