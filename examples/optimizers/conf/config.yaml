defaults:
  - _self_
  - optimizer: sgd
  - override hydra/launcher: ddp
  - override hydra/sweeper: ddp_optuna

dataset: digits
seed: 0
epochs: 15
batch_size: 64

hydra:
  launcher:
    nproc_per_node: 1
    devices_per_rank: 0
  sweeper:
    for_each: [optimizer, dataset] # nine searches. Each optimizer's file has its space.
    n_trials: 16
    metric: val_loss
    objective: best
    finalists: 2
    final_params:
      seed: range(100, 105)
