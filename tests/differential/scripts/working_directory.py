import os

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.utils import get_original_cwd, to_absolute_path
from observe import see


@hydra.main(version_base="1.3", config_path=".", config_name="config")
def main(cfg):
    see(cwd=os.getcwd(), output=os.path.normpath(HydraConfig.get().runtime.output_dir))
    see(original=get_original_cwd(), data=to_absolute_path("data"))


if __name__ == "__main__":
    main()
    see(after=os.getcwd())
