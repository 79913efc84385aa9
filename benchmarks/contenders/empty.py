"""A job that does next to nothing, for any launcher."""

import os
from pathlib import Path

import hydra


@hydra.main(version_base="1.3")
def main(cfg):
    Path(os.environ["RESULTS"], str(cfg.index)).write_text(str(cfg.index))


if __name__ == "__main__":
    main()
