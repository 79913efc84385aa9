"""What a launcher does first in `Launcher.setup()`, whether it will run the jobs or submit them to a scheduler."""

import functools
import logging
import os
import sys
import time
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hydra.core.utils import configure_log, setup_globals
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig, OmegaConf

from ddp_launcher.app import identity, surroundings, whole_script
from ddp_launcher.app.compose import refuse_saved_key, resolve_settings
from ddp_launcher.app.invocation import Invocation, unwrap
from ddp_launcher.backends import queue
from ddp_launcher.compat.hydra import hydra_state
from ddp_launcher.compat.hydra import sweeper as sweepers
from ddp_launcher.errors import LauncherError
from ddp_launcher.node.devices import refuse_own_context_outside
from ddp_launcher.program import script, shutdown
from ddp_launcher.program.capture import capture_program, capture_script
from ddp_launcher.program.libraries import choose_libraries
from ddp_launcher.protocol.program import Program
from ddp_launcher.search.goal import continue_goal
from ddp_launcher.settings import schema, submitit
from ddp_launcher.settings.backends import RaySettings
from ddp_launcher.settings.objectives import objective_rule, objectives
from ddp_launcher.store import requests
from ddp_launcher.store.code import CodeVersion, Manifest, SweepCode, keep_code
from ddp_launcher.store.sweep_folder import SweepFolder
from ddp_launcher.store.sweep_info import SweepInfo
from ddp_launcher.system.guest import fill_standard_descriptors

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
            whole_script.refuse_hidden_launcher(context, config, invocation.run_command)
        names = submitit.local_names(config, is_run_command=bool(invocation.run_command))
    schema.refuse_unknown(names, backend_kind)
    refuse_saved_key(config)  # before the sweeper can write the secret key into multirun.yaml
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
    return Setup(context, task, config, app_modules, invocation, explicit, settings, backend_settings)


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
    whole, libraries, environ = whole_script.capture(libraries, run_command)
    return capture_program(context, task, whole, libraries), environ


def open_folder(setup: Setup, program: Program) -> SweepFolder:
    config, cwd = setup.config, (program.script or program).cwd
    with hydra_state.current_job(config):
        sweep_dir, (directions, metrics) = str(config.hydra.sweep.dir), objectives(config)
        rule, mean_over = objective_rule(config), list(setup.settings.mean_over or ())
        subdir = OmegaConf.select(config, "hydra.output_subdir", throw_on_resolution_failure=False)
    if mean_over and directions and not rule:
        raise LauncherError(
            f"hydra.launcher.mean_over needs hydra/sweeper=ddp_optuna. This sweeper would tune {mean_over[0]}."
        )
    if setup.invocation.rerun:  # it has only some of a sweep's jobs, so none of them may be shown as the best
        directions, metrics, rule = [], [], None
    queue.refuse_if_queued(sweep_dir)
    folder = SweepFolder(sweep_dir, setup.settings.resume)
    queue.forget(folder.dir)
    requests.withdraw_stale(folder.dir)
    command = [sys.executable, *sys.orig_argv[1:]]
    info = SweepInfo(command, cwd, directions, metrics, time.time(), subdir, rule, mean_over)
    environ, is_alone = setup.invocation.environ_at_start(), setup.backend_settings or setup.settings.standalone
    engine = None if is_alone else surroundings.find_engine(environ, setup.invocation.is_from_shell())
    info = surroundings.note_surroundings(info, environ, identity.identify(config, 0, environ).reads, engine)
    folder.digest_variables = functools.partial(surroundings.digest_variables, environ)
    try:
        folder.info = continue_goal(info, folder) if rule else info
    except LauncherError:
        folder.close()
        raise
    folder.code = SweepCode(folder.dir, _code_keeper(setup, program, folder.dir))
    if setup.settings.resume and not folder.resumable_records():
        raw: Any = OmegaConf.to_container(config.hydra.sweep)
        advice = " To continue an earlier sweep, name its folder in hydra.sweep.dir." * ("${now:" in str(raw["dir"]))
        log.warning(f"There is nothing to resume in {folder.dir}, so all jobs run.{advice}")
    return folder


def _code_keeper(setup: Setup, program: Program, sweep_dir: Path) -> Callable[[], CodeVersion]:
    main, run_command, rerun = program.script, setup.invocation.run_command, setup.invocation.rerun
    files = {**program.sources.files, **({main.path: zlib.compress(main.source, 1)} if main else {})}
    manifest = Manifest(
        root=os.path.dirname(main.path) if main else program.cwd,
        script=main.path if main else None,
        module=main.module if main else None,
        argv=(main or program).argv,
        cwd=(main or program).cwd,
        options=run_command.options if run_command else None,
        command=list(sys.orig_argv),
        first_path=next(entry for entry in program.path if not (main and entry in main.added_paths)),
    )
    ask_git, original_dir = not (rerun and rerun.has_saved_code), Path(rerun.sweep_dir) if rerun else None
    return functools.partial(keep_code, sweep_dir, files, manifest, ask_git=ask_git, original_dir=original_dir)
