# @package _global_
optimizer:
  _target_: torch.optim.Adam
  lr: 0.001
  weight_decay: 0.0001

hydra:
  sweeper:
    params:
      optimizer.lr: tag(log, interval(0.0005, 0.5))
      optimizer.weight_decay: tag(log, interval(0.000001, 0.1))
