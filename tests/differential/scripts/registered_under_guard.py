from dataclasses import dataclass

import hydra
from hydra.core.config_store import ConfigStore
from observe import see
from omegaconf import OmegaConf


@dataclass
class Config:
    lr: float = 0.1
    scaled: float = "${scale:${lr}}"


@hydra.main(version_base="1.3", config_name="schema")
def main(cfg):
    instance = OmegaConf.to_object(cfg)
    see(instance=instance, is_own_class=type(instance) is Config, module=type(instance).__module__)


if __name__ == "__main__":
    factor = 4
    OmegaConf.register_new_resolver("scale", lambda value: value * factor)
    ConfigStore.instance().store("schema", Config)
    main()
