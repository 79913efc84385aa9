"""A swept config group gives each job its own environment, in time for the imports.

python examples/job_env/train.py -m env=one_thread,two_threads
"""

import os

import hydra
import torch

RUN_NAME = os.environ.get("RUN_NAME")


@hydra.main(version_base="1.3", config_path="conf", config_name="config")
def main(cfg):
    return f"{RUN_NAME}: {torch.get_num_threads()} thread(s)"


if __name__ == "__main__":
    main()
