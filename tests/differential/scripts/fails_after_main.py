import sys

import hydra
from observe import fail_on, see


@hydra.main(version_base="1.3", config_path=".", config_name="config")
def main(cfg):
    see(lr=cfg.lr)


if __name__ == "__main__":
    main()
    if fail_on(1):
        sys.exit("the export has failed")
