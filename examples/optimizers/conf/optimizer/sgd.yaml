# @package _global_
optimizer:
  _target_: torch.optim.SGD
  lr: 0.1
  momentum: 0.9

hydra:
  sweeper:
    params:
      optimizer.lr: tag(log, interval(0.003, 3))
      optimizer.momentum: interval(0, 0.99)
