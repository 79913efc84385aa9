defaults:
  - _self_
  - env: one_thread
  - override hydra/launcher: ddp

lr: 0.1

hydra:
  job:
    env_set:
      RUN_NAME: job${hydra.job.num}-lr${lr}
