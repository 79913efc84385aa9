import os

from observe import see

see(at_start=[os.environ.get(name) for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "BELOW", "GUARD", "GROWING")])
os.environ["OMP_NUM_THREADS"] = "2"
os.environ.setdefault("SHARD", os.environ["RANK"])

import hydra  # noqa: E402
import torch  # noqa: E402

os.environ["MKL_NUM_THREADS"] = "1"  # too late for torch
os.environ["BELOW"] = "yes"
os.environ["GROWING"] = os.environ.get("GROWING", "") + "x"


@hydra.main(version_base="1.3", config_path=".", config_name="config")
def main(cfg):
    see(threads=torch.get_num_threads(), values=[os.environ[name] for name in ("SHARD", "BELOW", "GUARD", "GROWING")])


if __name__ == "__main__":
    os.environ["GUARD"] = os.environ["LOCAL_RANK"]
    main()
