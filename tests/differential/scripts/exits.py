import atexit
import sys

import hydra
from observe import RANK, fail_on, see


@hydra.main(version_base="1.3", config_path=".", config_name="config")
def main(cfg):
    see(code=cfg.code)
    if cfg.code and not fail_on(cfg.rank):
        return
    atexit.register(see, at_exit=RANK)
    try:
        sys.exit(cfg.code)
    finally:
        see(unwound=True)


if __name__ == "__main__":
    try:
        main()
    except SystemExit as leaving:
        see(leaving=leaving.code)
        raise
