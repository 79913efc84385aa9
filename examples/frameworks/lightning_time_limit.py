"""Lightning's Trainer saves when its job is stopped, as at Slurm's time limit, and later goes on from that step."""

import logging
import os
import signal
import sys
from pathlib import Path

import hydra
import lightning
import toy
from hydra.core.hydra_config import HydraConfig
from lightning_trainer import Regression

log = logging.getLogger(__name__)


class SaveOnSigterm(lightning.Callback):
    def __init__(self, path):
        self.path, self.must_stop = path, False

    def on_train_start(self, trainer, model):
        # This replaces Lightning's handler, whose collective can get out of step with those of the training.
        signal.signal(signal.SIGTERM, lambda *_: setattr(self, "must_stop", True))
        log.info(f"Starting at {progress(trainer, model)}")

    def on_train_batch_end(self, trainer, model, *_):
        # The ranks get the signal at different moments, and must all save at the same step.
        if trainer.strategy.reduce_boolean_decision(self.must_stop, all=False):
            trainer.save_checkpoint(self.path)
            log.info(f"Saved at {progress(trainer, model)}")
            sys.exit()


def progress(trainer, model):
    return f"step {trainer.global_step}, with weights {model.layer.weight.sum():.12f}"


@hydra.main(version_base="1.3", config_path=".", config_name="config")
def main(cfg):
    folder = Path(HydraConfig.get().runtime.output_dir)  # the job's own, and the same after a requeue or a resume
    checkpoint = folder / "last.ckpt"
    trainer = lightning.Trainer(
        strategy="ddp",
        devices=int(os.environ["LOCAL_WORLD_SIZE"]),
        num_nodes=int(os.environ["GROUP_WORLD_SIZE"]),
        default_root_dir=folder,
        max_steps=cfg.get("steps", 8),
        callbacks=[SaveOnSigterm(checkpoint)],
        enable_progress_bar=False,
    )
    trainer.fit(Regression(cfg.lr), toy.loader(), ckpt_path=checkpoint if checkpoint.exists() else None)


if __name__ == "__main__":
    main()
