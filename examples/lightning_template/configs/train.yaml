defaults:
  - _self_
  - callbacks: default
  - trainer: default
  - hparams_search: null

seed: 1

model:
  _target_: src.classifier.Classifier
  lr: 0.1

data:
  _target_: src.classifier.Points
  batch_size: 32

logger:
  _target_: lightning.pytorch.loggers.CSVLogger
  save_dir: ${paths.output_dir}

paths:
  log_dir: ${oc.env:PROJECT_ROOT}/logs
  output_dir: ${hydra:runtime.output_dir}

hydra:
  run:
    dir: ${paths.log_dir}/runs/${now:%Y-%m-%d_%H-%M-%S}
  sweep:
    dir: ${paths.log_dir}/multiruns/${now:%Y-%m-%d_%H-%M-%S}
