"""Job 0 prints or returns 100 MB, or does nothing. Every job notes when it started."""

import os
import sys
import time
from pathlib import Path

import hydra


@hydra.main(version_base="1.3")
def main(cfg):
    Path(os.environ["RESULTS"], str(cfg.index)).write_text(str(time.time()))
    if cfg.index == 0 and cfg.load == "prints":
        for _ in range(100):
            sys.stdout.write(("x" * 99 + "\n") * 10_000)
    if cfg.index == 0 and cfg.load == "returns":
        return os.urandom(100_000_000)
    return None


if __name__ == "__main__":
    main()
