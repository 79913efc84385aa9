import os

import hydra
from observe import RANK, see
from omegaconf import OmegaConf

rank = int(os.environ["RANK"])
OmegaConf.register_new_resolver("local_rank", lambda: int(os.environ["LOCAL_RANK"]))
OmegaConf.register_new_resolver("rank_at_import", lambda: RANK)
OmegaConf.register_new_resolver("plus_rank", lambda base: base + rank)
OmegaConf.register_new_resolver("cached_size", lambda: os.environ["WORLD_SIZE"], use_cache=True)


@hydra.main(version_base="1.3", config_path=".", config_name="config")
def main(cfg):
    see(config=OmegaConf.to_container(cfg, resolve=True))


if __name__ == "__main__":
    main()
