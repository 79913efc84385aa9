import os
import sys

import hydra
from observe import differs_between_ranks, see

NAMES = ["RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_RANK", "GROUP_WORLD_SIZE", "ROLE_NAME"]
NAMES += ["ROLE_RANK", "ROLE_WORLD_SIZE", "TORCHELASTIC_RESTART_COUNT", "TORCHELASTIC_MAX_RESTARTS", "OMP_NUM_THREADS"]
NAMES += ["MASTER_ADDR", "TORCH_NCCL_ASYNC_ERROR_HANDLING"]
see(top={name: os.environ[name] for name in NAMES}, leaked=os.environ.get("WANDB_MODE"))
see(name=__name__, file=__file__, spec=__spec__, package=__package__, argv=sys.argv, path=sys.path, cwd=os.getcwd())


@hydra.main(version_base="1.3", config_path=".", config_name="config")
def main(cfg):
    see(task={name: os.environ[name] for name in NAMES}, config=cfg, argv=sys.argv)
    see(differ=[differs_between_ranks(name, os.environ[name]) for name in ("MASTER_PORT", "TORCHELASTIC_RUN_ID")])


if __name__ == "__main__":
    main()
