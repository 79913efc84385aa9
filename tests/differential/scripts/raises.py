import atexit
import sys
import time

import hydra
from observe import fail_on, see


def clean_up():
    time.sleep(0.5)
    see(at_exit=True)


@hydra.main(version_base="1.3", config_path=".", config_name="config")
def main(cfg):
    see(rank=cfg.rank)
    if fail_on(cfg.rank):
        atexit.register(clean_up)
        raise ValueError("diverged")


if __name__ == "__main__":
    sys.excepthook = lambda kind, error, frames: see(hook=error)
    try:
        main()
    except BaseException as error:
        see(caught=error)
        raise
