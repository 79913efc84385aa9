"""What `hydra-ddp resume` and `detach=true` tell the launcher when they start a sweep's command again."""

import contextlib
import dataclasses
import json
import os
import sys
from dataclasses import dataclass, field

from omegaconf import DictConfig, OmegaConf

from ddp_launcher.compat.hydra import hydra_state
from ddp_launcher.errors import LauncherError
from ddp_launcher.program.configs import override_for_sweep
from ddp_launcher.settings.variables import RESTART


@dataclass(frozen=True)
class Restart:
    sweep_dir: str
    must_resume: bool = False
    # The rest is for a detached launcher.
    started_fd: int | None = None  # a pipe to the command that waits in the user's terminal
    added_words: list[str] = field(default_factory=list)  # in the command, and not typed by the user
    times: list[tuple[list[str], str]] = field(default_factory=list)  # `${now:}`'s arguments, and what it gave

    @staticmethod
    def requested() -> "Restart | None":
        text = os.environ.pop(RESTART, None)
        return Restart(**json.loads(text)) if text else None

    def as_variables(self) -> dict[str, str]:
        return {RESTART: json.dumps(dataclasses.asdict(self))}

    @property
    def is_detached(self) -> bool:
        return self.started_fd is not None

    def prepare(self, config: DictConfig) -> None:
        """Hydra has read the added words by now. The sweep records the command as typed, and its nodes compare that."""
        if self.must_resume and not config.hydra.launcher.resume:
            raise LauncherError(
                "The script has not passed its arguments on to Hydra, so nothing was resumed. "
                f"Start it with hydra.sweep.dir={self.sweep_dir} and hydra.launcher.resume=true."
            )
        OmegaConf.get_cache(config)["now"].update({tuple(arguments): text for arguments, text in self.times})
        for word in self.added_words:
            for words in (sys.argv, sys.orig_argv):
                if word in words:
                    del words[-1 - words[::-1].index(word)]

    def keep_folder(self, config: DictConfig) -> None:
        """The command names the folder too, but a script may add a folder of its own choice to `sys.argv`."""
        with hydra_state.current_job(config):
            is_kept = os.path.abspath(str(config.hydra.sweep.dir)) == self.sweep_dir
        if not is_kept:
            override_for_sweep(config, {"sweep.dir": self.sweep_dir})

    def report_start(self, jobs: int) -> None:
        """Lets the waiting command return. `jobs` is the number submitted so far, or 0 in a follower."""
        if self.started_fd is not None:
            with contextlib.suppress(OSError), open(self.started_fd, "w") as pipe:  # the command may have been killed
                pipe.write(str(jobs))
