import atexit
import time

import hydra
import torch.distributed as dist
from observe import RANK, hear, see, tell


@hydra.main(version_base="1.3", config_path=".", config_name="config")
def main(cfg):
    store, _, _ = next(dist.rendezvous("env://"))
    if RANK == 0:
        store.set("best", str(cfg.lr))
        atexit.register(tell, "rank-0-ends")
    else:
        hear("rank-0-ends")
        time.sleep(1.5)
    see(best=store.get("best"), count=store.add("count", 1))


if __name__ == "__main__":
    main()
