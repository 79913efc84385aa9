"""A small project in the shape of the usual Lightning and Hydra templates. Nothing in it knows of this launcher.

docs/recipes.md shows how to sweep it.
"""

import os
import sys
from pathlib import Path

import hydra
import lightning
from hydra.utils import instantiate

# The templates do these two steps with rootutils.
ROOT = Path(__file__).resolve().parents[1]
os.environ["PROJECT_ROOT"] = str(ROOT)
sys.path.insert(0, str(ROOT))


@hydra.main(version_base="1.3", config_path="../configs", config_name="train")
def main(cfg):
    if cfg.seed:
        lightning.seed_everything(cfg.seed, workers=True)
    model, data = instantiate(cfg.model), instantiate(cfg.data)
    callbacks = [instantiate(each) for each in cfg.callbacks.values()]
    trainer = instantiate(cfg.trainer, callbacks=callbacks, logger=instantiate(cfg.logger))
    trainer.fit(model, datamodule=data)
    metrics = dict(trainer.callback_metrics)
    trainer.test(model, datamodule=data, ckpt_path=trainer.checkpoint_callback.best_model_path, verbose=False)
    return metrics[cfg.optimized_metric].item() if "optimized_metric" in cfg else None


if __name__ == "__main__":
    main()
