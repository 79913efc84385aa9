defaults:
  - _self_
  - override hydra/launcher: ddp
  - override hydra/sweeper: optuna

lr: 0.1

hydra:
  launcher:
    nproc_per_node: 2
    devices_per_rank: 0
    init_process_group: true
    on_failure: ignore # a trial that fails is a bad trial, not the end of the study
    failure_value: .inf
  sweeper:
    direction: minimize
    n_trials: 8
    n_jobs: 4 # trials in a batch: a multiple of the jobs that fit at once
    params:
      lr: tag(log, interval(0.001, 0.3))
