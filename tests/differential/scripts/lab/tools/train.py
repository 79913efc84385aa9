import sys

import hydra
from hydra.core.hydra_config import HydraConfig
from observe import see

from . import NAME


@hydra.main(version_base="1.3", config_path="../..", config_name="config")
def main(cfg):
    see(config=cfg, job=HydraConfig.get().job.name, sibling=NAME)


if __name__ == "__main__":
    see(spec=__spec__.name, package=__package__, file=__file__, argv=sys.argv, path=sys.path)
    main()
