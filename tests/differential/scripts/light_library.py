import logging
import os
import random
import signal
import warnings

import hydra
import labkit
from observe import differs_between_ranks, see


@hydra.main(version_base="1.3", config_path=".", config_name="config")
def main(cfg):
    see(rank=labkit.LOCAL_RANK, has_own_pid=os.getpid() == labkit.PID, draw=random.random())
    see(tokens_differ=differs_between_ranks("token", labkit.TOKEN))
    see(level=logging.getLogger("labkit").level, is_strict=("error", None, FutureWarning, None, 0) in warnings.filters)
    signal.raise_signal(signal.SIGALRM)


if __name__ == "__main__":
    main()
