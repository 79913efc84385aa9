"""What `hydra/launcher=ddp` does with the settings of a config that was written for submitit or for `ddp_slurm`."""

import logging
from dataclasses import fields
from typing import Any

from omegaconf import DictConfig, OmegaConf

from ddp_launcher.errors import LauncherError
from ddp_launcher.settings.backends import SlurmSettings
from ddp_launcher.settings.schema import JobSettings, SweepSettings

log = logging.getLogger(__name__)

_LOCAL = {each.name for kind in (JobSettings, SweepSettings) for each in fields(kind)}
SLURM_ONLY = frozenset(each.name for each in fields(SlurmSettings)) - _LOCAL
_INSTEAD = {"tasks_per_node": "nproc_per_node", "timeout_min": "timeout_s", "gpus_per_node": "devices_per_rank"}


def ignored_by(target: str) -> frozenset[str]:
    """The settings that the launcher with this `_target_` accepts, and never reads."""
    return frozenset({"submitit_folder", "stderr_to_stdout"}) if target.endswith(".DDPSlurmLauncher") else SLURM_ONLY


def local_names(config: DictConfig, *, is_run_command: bool) -> list[str]:
    """The keys of `hydra.launcher`, without Slurm's.

    `hydra-ddp run` stands in for torchrun, which ignores the config's launcher. Anywhere else, and for a setting on
    the command line, the user may have meant to submit the sweep, so it must not start on a login node.
    """
    names = [str(name) for name in config.hydra.launcher]
    of_slurm = [name for name in names if name in SLURM_ONLY]
    overrides: Any = OmegaConf.to_container(config.hydra.overrides.hydra)  # unresolved
    typed = {override.lstrip("+").partition("=")[0] for override in overrides}
    if refused := [name for name in of_slurm if not is_run_command or f"hydra.launcher.{name}" in typed]:
        hints = "".join(f" For {name}, see {_INSTEAD[name]}." for name in refused if name in _INSTEAD)
        raise LauncherError(
            f"hydra/launcher=ddp runs jobs on this machine, and has no {_listed(refused)}. "
            f"To submit them to Slurm, use hydra/launcher=ddp_slurm. Otherwise remove what is named here.{hints}"
        )
    if of_slurm:
        log.info(f"Jobs run on this machine, without the config's {_listed(of_slurm)}.")
    return [name for name in names if name not in of_slurm]


def _listed(names: list[str]) -> str:
    return ", ".join(f"hydra.launcher.{name}" for name in names)
