"""Under hydra/launcher=ddp, `hydra-ddp run` or torchrun. $JOB names another job's module."""

import importlib
import os

import hydra

job = importlib.import_module(os.environ.get("JOB", "job"))


@hydra.main(version_base="1.3")
def main(cfg):
    job.run(cfg.index)


if __name__ == "__main__":
    main()
