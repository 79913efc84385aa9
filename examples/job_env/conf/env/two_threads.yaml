# @package _global_
hydra:
  job:
    env_set:
      OMP_NUM_THREADS: 2
