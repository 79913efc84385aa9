"""What a launcher does first in `Launcher.setup()`, whether it will run the jobs or submit them to a scheduler."""

import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from hydra.core.utils import configure_log, setup_globals
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig, OmegaConf

from ddp_launcher.compat.hydra import hydra_state
from ddp_launcher.compat.hydra import sweeper as sweepers
from ddp_launcher.compat.own_log import keep_warnings
from ddp_launcher.compose.composer import refuse_saved_key, resolve_settings
from ddp_launcher.errors import LauncherError
from ddp_launcher.node.devices import refuse_own_context_outside
from ddp_launcher.program import script, shutdown
from ddp_launcher.program.capture import capture_program, capture_script
from ddp_launcher.program.libraries import choose_libraries
from ddp_launcher.protocol.program import Program
from ddp_launcher.restart.invocation import Invocation, unwrap
from ddp_launcher.restart.restart import MoveSweepDir, Restart
from ddp_launcher.settings import schema, submitit
from ddp_launcher.settings.backends import RaySettings
from ddp_launcher.settings.keys import key_of
from ddp_launcher.system.guest import fill_standard_descriptors
from ddp_launcher.whole_script import sweep_setup

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Setup:
    context: HydraContext
    task: TaskFunction
    config: DictConfig  # the sweep's own, from which Hydra composes each job's
    app_modules: list[str]  # what the app had imported before any module of ours
    invocation: Invocation
    explicit: dict[str, Any]  # `hydra.launcher`, resolved
    settings: schema.SweepSettings
    backend_settings: Any  # those that `ddp_slurm` or `ddp_ray` adds; None for `ddp`
    is_run_dir: bool  # for these two, see `Restart`
    move_sweep_dir: MoveSweepDir

    def sweep_dir(self) -> str:
        with hydra_state.current_job(self.config):
            return str(self.config.hydra.sweep.dir)

    def warn_if_run_dir_is_idle(self) -> None:
        typed: Any = OmegaConf.to_container(self.config.hydra.overrides.hydra)
        if "hydra.run.dir" in map(key_of, typed) and not (self.is_run_dir or self.invocation.restart):
            log.warning("hydra.run.dir has no effect in a sweep. Use hydra.sweep.dir.")

    def restart_in(self, sweep_dir: str) -> Restart:
        """The request to start this sweep again as it was started now."""
        overrides: Any = OmegaConf.to_container(self.config.hydra.overrides.task)
        earlier = self.invocation.restart or Restart(sweep_dir, self.is_run_dir)
        times = [(list(arguments), text) for arguments, text in OmegaConf.get_cache(self.config)["now"].items()]
        first_overrides = overrides if earlier.first_overrides is None else earlier.first_overrides
        return replace(earlier, first_overrides=first_overrides, times=times)


def read_setup(
    context: HydraContext, task: TaskFunction, config: DictConfig, app_modules: list[str], backend_kind: type | None
) -> Setup:
    if script.is_loading:
        raise LauncherError(
            'Importing the app starts its sweep again. Put the call to the task under `if __name__ == "__main__":`.'
        )
    fill_standard_descriptors()
    setup_globals()
    hydra_state.check_support()
    shutdown.check_support()
    configure_log(config.hydra.hydra_logging, config.hydra.verbose)
    keep_warnings()
    if sweeper := sweepers.find_sweeper():
        sweepers.allow_hydra_resolver(sweeper, config)
    task, invocation = unwrap(task)
    if invocation.rerun:
        invocation.rerun.prepare(config)
    if invocation.restart:
        invocation.restart.prepare(config)
    if backend_kind:
        names = [str(name) for name in config.hydra.launcher]
    else:
        if invocation.run_command:
            sweep_setup.refuse_hidden_launcher(context, config, invocation.run_command)
        names = submitit.local_names(config, is_run_command=bool(invocation.run_command))
    schema.refuse_unknown(names, backend_kind)
    refuse_saved_key(config)  # before the sweeper can write the secret key into multirun.yaml
    is_run_dir = sweep_setup.use_run_dir(config, invocation)
    move = invocation.restart.keep_folder(config, context.config_loader) if invocation.restart else lambda job: None
    with hydra_state.current_job(config):
        explicit = resolve_settings(config, names)
    settings = schema.read_settings(schema.SweepSettings, explicit, os.environ)
    if backend_kind and settings.nnodes not in (None, (1, 1)):
        instead = "nodes_per_job" if backend_kind is RaySettings else "nodes"
        raise LauncherError(
            f"{schema.given('nnodes', explicit, os.environ)} counts launchers that you start yourself. "
            f"Here, use hydra.launcher.{instead}."
        )
    backend_settings = backend_kind and schema.read_settings(backend_kind, explicit, os.environ)
    return Setup(context, task, config, app_modules, invocation, explicit, settings, backend_settings, is_run_dir, move)


def capture(setup: Setup, *, is_first_launcher: bool) -> tuple[Program, Mapping[str, str]]:
    """The program, and the environment variables that its ranks inherit."""
    context, task, run_command = setup.context, setup.task, setup.invocation.run_command
    libraries = choose_libraries(setup.settings.preload, setup.app_modules, task)
    if setup.settings.run_in_ranks == "task":
        if run_command:
            raise LauncherError(
                "hydra.launcher.run_in_ranks=task does not go with `hydra-ddp run`. "
                "Use `python SCRIPT -m hydra/launcher=ddp`."
            )
        return capture_program(context, task, capture_script(is_first_launcher, is_whole=False), libraries), os.environ
    if run_command and setup.settings.devices is not None and not setup.backend_settings:
        refuse_own_context_outside(setup.settings.devices, run_command.environ)
    whole, libraries, environ = sweep_setup.capture(libraries, run_command)
    return capture_program(context, task, whole, libraries), environ
