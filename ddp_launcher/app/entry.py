"""`Launcher.setup()`, for all three launchers."""

from collections.abc import Sequence
from typing import Protocol

from hydra.core.utils import JobReturn
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig

from ddp_launcher.app.setup import Setup, read_setup
from ddp_launcher.app.start import start_sweep
from ddp_launcher.compat.hydra import sweeper as sweepers
from ddp_launcher.errors import LauncherError
from ddp_launcher.restart.invocation import Invocation
from ddp_launcher.settings.backends import RaySettings, SlurmSettings
from ddp_launcher.whole_script.script_exit import ScriptExit

_BACKEND_SETTINGS = {"ddp": None, "ddp_slurm": SlurmSettings, "ddp_ray": RaySettings}
_sweeps_begun: list[Invocation] = []  # a script may call several @hydra.main functions


class Launches(Protocol):
    def launch(self, batch: Sequence[Sequence[str]], first_num: int) -> Sequence[JobReturn]: ...


def set_up(
    name: str, context: HydraContext, task: TaskFunction, config: DictConfig, app_modules: list[str]
) -> Launches:
    setup = read_setup(context, task, config, app_modules, _BACKEND_SETTINGS[name])
    if name != "ddp_slurm":
        _detach_if_asked(setup)
    _sweeps_begun.append(setup.invocation)
    if setup.settings.run_in_ranks == "task" or setup.invocation.run_command:
        return _start(name, setup)
    # With run_in_ranks=script, only the ranks may run the rest of the script, so the launcher exits after the sweep.
    # Under `hydra-ddp run`, `LauncherPass` does that.
    try:
        sweep = _start(name, setup)
    except SystemExit as follower_is_done:
        ScriptExit().leave(follower_is_done)
    sweepers.after_multirun(sweepers.find_sweeper(), context.callbacks, ScriptExit().leave)
    return sweep


def _detach_if_asked(setup: Setup) -> None:
    if (
        setup.settings.dry_run
        or not setup.settings.detach
        or any(each.is_detached for each in [*_sweeps_begun, setup.invocation])
    ):
        return
    if _sweeps_begun:
        raise LauncherError(
            "hydra.launcher.detach=true starts the script again, which would repeat the sweep that it has run already. "
            "Set it for the script's first sweep, or leave it out."
        )
    from ddp_launcher.app.detach import detach  # few sweeps need its imports

    detach(setup)


def _start(name: str, setup: Setup) -> Launches:
    if name == "ddp_slurm" and not setup.invocation.allocation:
        from ddp_launcher.app.submit import SweepToSubmit  # only a login node needs these slow imports

        return SweepToSubmit(setup)
    return start_sweep(setup)
