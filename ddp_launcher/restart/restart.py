"""The one request with which `detach`, `resume`, `rerun` and a Slurm allocation start a sweep's command again.

The command could choose another folder the second time, as with `${now:}`. So the request names the sweep's folder,
and says how the first run has named it, so that new jobs go where that run would have put them.
"""

import contextlib
import dataclasses
import json
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from hydra.core.config_loader import ConfigLoader
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, flag_override

from ddp_launcher.compat.hydra import hydra_state
from ddp_launcher.errors import LauncherError
from ddp_launcher.program.configs import as_literal
from ddp_launcher.restart import command_line
from ddp_launcher.settings.variables import RESTART

MoveSweepDir = Callable[[DictConfig], None]  # changes `hydra.sweep.dir` in a job's config


@dataclass(frozen=True)
class Restart:
    sweep_dir: str
    is_run_dir: bool = False  # the sweep is a single job in `hydra.run.dir`
    first_overrides: list[str] | None = None  # the first run's, apart from those for Hydra itself
    times: list[tuple[list[str], str]] = field(default_factory=list)  # `${now:}`'s arguments, and what it gave then
    must_resume: bool = False
    is_rerun: bool = False  # the folder holds a `Rerun`
    added_word: str | None = None  # in the command, and not typed by the user
    started_fd: int | None = None  # for `detach`: a pipe to the command that waits in the user's terminal

    @staticmethod
    def requested() -> "Restart | None":
        text = os.environ.pop(RESTART, None)
        return Restart(**json.loads(text)) if text else None

    def as_variables(self) -> dict[str, str]:
        return {RESTART: json.dumps(dataclasses.asdict(self))}

    def naming_folder(self, command: list[str]) -> tuple[list[str], "Restart"]:
        """Adds the folder to the command too, since Hydra's callbacks read it before the launcher can change it."""
        word = command_line.folder_override(self.sweep_dir, is_run_dir=self.is_run_dir)
        return command_line.add_overrides(command, [word]), replace(self, added_word=word)

    @property
    def is_detached(self) -> bool:
        return self.started_fd is not None

    def prepare(self, config: DictConfig) -> None:
        """Hydra has read the added word by now. The sweep records the command as typed, and its nodes compare that."""
        if self.must_resume and not config.hydra.launcher.resume:
            raise LauncherError(
                "The script has not passed its arguments on to Hydra, so nothing was resumed. "
                f"Start it with hydra.sweep.dir={self.sweep_dir} and hydra.launcher.resume=true."
            )
        OmegaConf.get_cache(config)["now"].update({tuple(arguments): text for arguments, text in self.times})
        for_jobs: Any = OmegaConf.to_container(config.hydra.overrides.hydra)  # each job names its own `sweep.dir`
        for words in (sys.argv, sys.orig_argv, [] if self.is_run_dir else for_jobs):
            if self.added_word and self.added_word in words:
                del words[-1 - words[::-1].index(self.added_word)]
        with flag_override(config.hydra, "readonly", False):
            config.hydra.overrides.hydra = for_jobs

    def keep_folder(self, config: DictConfig, loader: ConfigLoader) -> MoveSweepDir:
        """Gives the sweep its folder. A job whose `hydra.sweep.dir` is another keeps its place relative to that."""
        hydra: Any = OmegaConf.to_container(config.hydra)

        def folder_with(overrides: list[str]) -> str:
            first = loader.load_configuration(
                hydra["job"]["config_name"], [*hydra["overrides"]["hydra"], *overrides], RunMode.MULTIRUN
            )
            OmegaConf.copy_cache(config, first)
            with hydra_state.current_job(first):
                folder = os.path.abspath(str(first.hydra.sweep.dir))
            OmegaConf.copy_cache(first, config)  # the jobs get the same time and the same random name
            return folder

        try:
            named = folder_with(hydra["overrides"]["task"] if self.first_overrides is None else self.first_overrides)
        except HydraException:  # the config files have lost a key that the first run has set
            named = folder_with(hydra["overrides"]["task"])
        with flag_override(config.hydra, "readonly", False):
            config.hydra.sweep.dir = as_literal(self.sweep_dir)

        def move(job: DictConfig) -> None:
            place = os.path.relpath(str(job.hydra.sweep.dir), named)
            job.hydra.sweep.dir = as_literal(os.path.normpath(os.path.join(self.sweep_dir, place)))

        return move

    def report_start(self, jobs: int) -> None:
        """Lets the waiting command return. `jobs` is the number submitted so far, or 0 in a follower."""
        if self.started_fd is not None:
            with contextlib.suppress(OSError), open(self.started_fd, "w") as pipe:  # the command may have been killed
                pipe.write(str(jobs))
