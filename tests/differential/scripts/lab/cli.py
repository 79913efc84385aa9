import hydra
from hydra.core.hydra_config import HydraConfig
from observe import see


@hydra.main(version_base="1.3")
def main(cfg):
    see(config=cfg, job=HydraConfig.get().job.name, module=__name__)
