"""A trial that logs a curve of ten steps, and notes when it began."""

import os
import time
from pathlib import Path

import hydra

import ddp_launcher


@hydra.main(version_base="1.3")
def main(cfg):
    Path(os.environ["RESULTS"], os.environ["DDP_JOB_NUM"]).write_text(str(time.time()))
    for step in range(10):
        ddp_launcher.log_metrics({"loss": (cfg.x - 0.3) ** 2 + cfg.depth + 1 / (step + 1)}, step)


if __name__ == "__main__":
    main()
