"""The launcher's side of `hydra-ddp rerun`, which starts the sweep's own command again with a variable set."""

import dataclasses
import json
import logging
import os
import re
from dataclasses import dataclass
from typing import Any

from omegaconf import DictConfig, OmegaConf, flag_override

from ddp_launcher.compat.hydra.hydra_state import is_custom
from ddp_launcher.program.configs import as_literal, override_for_sweep

log = logging.getLogger(__name__)

VARIABLE = "DDP_LAUNCHER_RERUN"


@dataclass(frozen=True)
class Rerun:
    job: int
    overrides: list[str]
    saved_config: str
    original_folder: str
    folder: str
    world_size: int
    resolved: str | None

    @staticmethod
    def requested() -> "Rerun | None":
        return Rerun(**json.loads(text)) if (text := os.environ.pop(VARIABLE, None)) else None

    def as_variables(self) -> dict[str, str]:
        return {VARIABLE: json.dumps(dataclasses.asdict(self))}

    def prepare(self, master: DictConfig) -> None:
        """All the job's ranks run on one node."""
        launcher = {"nproc_per_node": self.world_size, "nodes_per_job": 1, "standalone": True, "resume": False}
        override_for_sweep(master, {"sweep.dir": self.folder, "sweep.subdir": ".", "run.dir": self.folder})
        override_for_sweep(master, {f"launcher.{name}": value for name, value in launcher.items()})

    def restore_config(self, config: DictConfig) -> None:
        """The config files may have changed since the job ran. Keys that are unchanged keep their types."""
        saved: Any = OmegaConf.to_container(OmegaConf.load(self.saved_config))
        saved = self._redirect(saved)
        now: Any = OmegaConf.to_container(OmegaConf.create(OmegaConf.to_yaml(config)))
        changed = [
            key for key in {**now, **saved} if key != "hydra" and repr(now.get(key, ...)) != repr(saved.get(key, ...))
        ]
        if names := sorted(filter(is_custom, set(re.findall(r"\$\{([\w.]+):", str(saved))))):
            log.warning(
                f"Job {self.job}'s config calls the resolver {', '.join(names)}, which may answer differently now."
            )
        with flag_override(config, ["struct", "readonly"], False):
            for key in changed:
                if key in saved:
                    config[key] = saved[key]
                else:
                    del config[key]

    def _redirect(self, value: Any) -> Any:
        """A config may name the job's folder by itself, as with `hydra.run.dir=${output_dir}`. That must stay whole."""
        if isinstance(value, dict):
            return {key: self._redirect(item) for key, item in value.items()}
        is_original = isinstance(value, str) and "\0" not in value and os.path.realpath(value) == self.original_folder
        return as_literal(self.folder) if is_original and self.original_folder != os.getcwd() else value

    def warn_if_changed(self, resolved: str) -> None:
        if self.resolved not in (None, resolved):
            log.warning(f"A variable or setting that job {self.job}'s config refers to has changed since it ran.")
