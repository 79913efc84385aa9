defaults:
  - default

strategy: ddp
accelerator: gpu
devices: 4
