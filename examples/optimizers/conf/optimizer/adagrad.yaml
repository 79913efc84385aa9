# @package _global_
optimizer:
  _target_: torch.optim.Adagrad
  lr: 0.01

hydra:
  sweeper:
    params:
      optimizer.lr: tag(log, interval(0.003, 3))
