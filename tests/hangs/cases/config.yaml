defaults:
  - override hydra/launcher: ddp
  - _self_

case: uneven_batches
timed: false

hydra:
  job:
    chdir: true
  sweep:
    subdir: ${case}
  launcher:
    nproc_per_node: ${ranks:${case}}
    n_jobs: 100  # the cases mostly sleep
