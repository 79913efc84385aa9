defaults:
  - config
  - _self_
  - override hydra/sweeper: ddp_optuna

epochs: 30

hydra:
  sweeper:
    n_trials: 40
    direction: maximize
    metric: accuracy
    sampler: prior # begins at the values of config.yaml
    pruner: halving
    params:
      optimizer: choice(sgd, adam)
      optimizer.lr: tag(log, interval(0.00001, 1))
      batch_size: choice(16, 32, 64, 128)
    # The best three run again on five seeds that the search has not used. That round alone names the winner.
    finalists: 3
    final_params:
      seed: range(100, 105)
