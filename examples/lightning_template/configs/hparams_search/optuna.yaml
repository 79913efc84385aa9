# @package _global_

# Written for Hydra's own Optuna sweeper.
defaults:
  - override /hydra/sweeper: optuna

optimized_metric: val/acc

hydra:
  mode: MULTIRUN
  sweeper:
    _target_: hydra_plugins.hydra_optuna_sweeper.optuna_sweeper.OptunaSweeper
    direction: maximize
    n_trials: 4
    n_jobs: 1
    sampler:
      _target_: optuna.samplers.TPESampler
      seed: 0
    params:
      model.lr: interval(0.001, 0.3)
      data.batch_size: choice(16, 32, 64)
