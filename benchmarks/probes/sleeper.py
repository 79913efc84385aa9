"""A trial that lasts about as long as its parameter says, and notes when it ran."""

import os
import time
from pathlib import Path

import hydra


@hydra.main(version_base="1.3")
def main(cfg):
    start = time.time()
    time.sleep(cfg.seconds * cfg.get("slowness", 1) * (1 + cfg.get("seed", 0) / 4))
    Path(os.environ["RESULTS"], os.environ["DDP_JOB_NUM"]).write_text(f"{start} {time.time()}")
    return cfg.seconds


if __name__ == "__main__":
    main()
