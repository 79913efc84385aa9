"""From `Launcher.setup()` to a sweep that can take jobs. Followers never return from here."""

import contextlib
import dataclasses
import functools
import importlib.util
import logging
import os
import secrets
import sys
import time
from collections.abc import Mapping
from typing import Any

from hydra.core.utils import configure_log, setup_globals
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig, OmegaConf

from ddp_launcher.app import launcher_pass, whole_script
from ddp_launcher.app.compose import Composer, refuse_saved_key, resolve_settings
from ddp_launcher.app.master_config import objectives, override_for_sweep
from ddp_launcher.app.rerun import VARIABLE as RERUN_VARIABLE
from ddp_launcher.app.rerun import Rerun
from ddp_launcher.app.sweep import Sweep
from ddp_launcher.app.sweeper import TiedSweep
from ddp_launcher.backends.base import Backend
from ddp_launcher.backends.launchers import Launchers
from ddp_launcher.backends.peers.engines import is_from_shell
from ddp_launcher.backends.peers.plan import make_plan
from ddp_launcher.backends.slurm.orders import Allocation
from ddp_launcher.compat.hydra import hydra_state
from ddp_launcher.compat.hydra.loader import SweepLoader
from ddp_launcher.coordinator.coordinator import Coordinator
from ddp_launcher.coordinator.loop import Loop
from ddp_launcher.errors import LauncherError
from ddp_launcher.node.limits import raised_limits
from ddp_launcher.program import script, shutdown
from ddp_launcher.program.capture import capture_program, capture_script
from ddp_launcher.program.libraries import choose_libraries, must_come_first
from ddp_launcher.protocol.program import Program
from ddp_launcher.report.announce import announce
from ddp_launcher.report.console import Console
from ddp_launcher.settings import schema
from ddp_launcher.settings.backends import RaySettings
from ddp_launcher.store import records
from ddp_launcher.store.job_store import JobStore
from ddp_launcher.store.requests import taking_requests
from ddp_launcher.store.submitted_folder import SubmittedFolder
from ddp_launcher.store.sweep_folder import SweepFolder
from ddp_launcher.store.sweep_info import SweepInfo
from ddp_launcher.system.guest import fill_standard_descriptors

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Setup:
    explicit: dict[str, Any]  # the settings in the sweep's own config
    settings: schema.SweepSettings
    own: Any  # the settings that this launcher has beyond those of `ddp`
    rerun: Rerun | None


def start_sweep(
    context: HydraContext,
    task: TaskFunction,
    config: DictConfig,
    app_modules: list[str],
    own_kind: type | None = None,
    allocation: Allocation | None = None,
) -> TiedSweep:
    setup = read_setup(config, own_kind)
    settings, rerun = setup.settings, setup.rerun
    if allocation:  # its tasks are one sweep, whatever was habit under torchrun
        meeting = {"nnodes": None, "master_addr": None, "rdzv_backend": "static", "rdzv_endpoint": None}
        settings = dataclasses.replace(settings, standalone=False, **meeting)  # type: ignore[arg-type]
    whole_script.refuse_hidden_launcher(context, config)
    plan = None if own_kind is RaySettings else make_plan(settings, os.environ, is_from_shell())
    is_first_launcher = not (plan and plan.task and plan.task.rank)
    if is_first_launcher:
        _warn_of_idle_settings(settings)
        if not rerun:
            whole_script.choose_folder(config)
    if settings.start_method == "warm" and (library := must_come_first(app_modules)):
        log.info(f"Ranks start cold, since {library} has to be imported before other libraries.")
        settings = dataclasses.replace(settings, start_method="spawn")
    program, environ = capture(context, task, settings, app_modules, is_first_launcher)
    with contextlib.ExitStack() as resources:
        console = resources.enter_context(Console())
        resources.enter_context(raised_limits())
        backend: Backend
        if plan:
            options = launcher_pass.current.options if launcher_pass.current else []
            backend = Launchers(plan, settings, setup.explicit, options, program, environ, console, resources)
        else:
            backend = _connect_to_ray(setup.own, settings, program, resources)
        if allocation:
            folder = _open_submitted_folder(config, settings, allocation)
        else:
            folder = open_folder(config, settings, (program.script or program).cwd)
        resources.callback(folder.close)

        loop = Loop(settings, backend.placer)
        store = JobStore(folder, lambda attempt_id, stamp: loop.post(Coordinator.on_recorded, attempt_id, stamp))
        resources.callback(console.summary, store.records, folder.dir)
        loop.subscribe(store.on_event)
        loop.subscribe(functools.partial(announce, console))
        try:
            backend.connect(loop, folder)
        finally:
            resources.callback(loop.close)  # first to run, while the nodes can still stop their ranks

        composer = Composer(
            SweepLoader(context.config_loader, config),
            program.script,
            settings.rdzv_id or secrets.token_hex(4),
            backend.nodes_for,
            setup.explicit,
            rerun,
            job_defaults=backend.job_defaults,
            lacking_variables=backend.lacking_variables,
            shell_setup=allocation.orders.settings.setup if allocation else (),
        )
        sweep = Sweep(context, settings, composer, loop, store, console, allocation)
        resources.enter_context(taking_requests(folder.dir, sweep.take_request))
        given_jobs = {rerun.job: rerun.overrides} if rerun else allocation.share if allocation else None
        return TiedSweep(sweep, resources.pop_all(), given_jobs)


def read_setup(config: DictConfig, own_kind: type | None) -> Setup:
    if script.is_loading:
        raise LauncherError(
            'Importing the app starts its sweep again. Put the call to the task under `if __name__ == "__main__":`.'
        )
    fill_standard_descriptors()
    setup_globals()
    hydra_state.check_support()
    shutdown.check_support()
    configure_log(config.hydra.hydra_logging, config.hydra.verbose)
    if rerun := Rerun.requested():
        rerun.prepare(config)
    names = [str(name) for name in config.hydra.launcher]
    schema.refuse_unknown(names, own_kind)
    refuse_saved_key(config)  # now, before the sweeper writes multirun.yaml
    with hydra_state.current_job(config):
        explicit = resolve_settings(config, names)
    settings = schema.read_settings(schema.SweepSettings, explicit, os.environ)
    if own_kind and settings.nnodes not in (None, (1, 1)):
        instead = "nodes_per_job" if own_kind is RaySettings else "nodes"
        raise LauncherError(
            f"{schema.given('nnodes', explicit, os.environ)} counts launchers that you start yourself. "
            f"Here, use hydra.launcher.{instead}."
        )
    return Setup(explicit, settings, own_kind and schema.read_settings(own_kind, explicit, os.environ), rerun)


def _warn_of_idle_settings(settings: schema.SweepSettings) -> None:
    if unsupported := schema.unsupported(settings, os.environ):
        log.warning(f"Ignoring {', '.join(unsupported)}: hydra/launcher=ddp has no such option.")
    for text in schema.without_effect(settings):
        log.warning(text)


def capture(
    context: HydraContext, task: TaskFunction, settings: schema.SweepSettings, app_modules: list[str], is_first: bool
) -> tuple[Program, Mapping[str, str]]:
    """The program, and the variables that its ranks inherit."""
    libraries = choose_libraries(settings.preload, app_modules, task)
    if settings.run_in_ranks == "task":
        if launcher_pass.current:
            raise LauncherError(
                "hydra.launcher.run_in_ranks=task does not go with `hydra-ddp run`. "
                "Use `python SCRIPT -m hydra/launcher=ddp`."
            )
        return capture_program(context, task, capture_script(is_first, is_whole=False), libraries), os.environ
    whole, libraries, environ = whole_script.capture(libraries)
    program = capture_program(context, task, whole, libraries)
    whole_script.stop_after_sweep(context)
    return program, {name: text for name, text in environ.items() if name != RERUN_VARIABLE}


def _connect_to_ray(
    own: RaySettings, settings: schema.SweepSettings, program: Program, resources: contextlib.ExitStack
) -> Backend:
    if importlib.util.find_spec("ray") is None:
        raise LauncherError("hydra/launcher=ddp_ray needs Ray: pip install 'hydra-ddp-launcher[ray]'")
    from ddp_launcher.backends.ray.backend import RayCluster

    return RayCluster(own, settings, program, resources)


def open_folder(config: DictConfig, settings: schema.SweepSettings, cwd: str) -> SweepFolder:
    with hydra_state.current_job(config):
        folder = SweepFolder(str(config.hydra.sweep.dir), settings.resume)
        subdir = OmegaConf.select(config, "hydra.output_subdir", throw_on_resolution_failure=False)
        folder.info = SweepInfo([sys.executable, *sys.orig_argv[1:]], cwd, *objectives(config), time.time(), subdir)
    return folder


def _open_submitted_folder(config: DictConfig, settings: schema.SweepSettings, allocation: Allocation) -> SweepFolder:
    sweep_dir, run = allocation.dir, allocation.orders.run
    override_for_sweep(config, {"sweep.dir": str(sweep_dir)})  # `${now:}` would give another
    if allocation.share:
        return SubmittedFolder(str(sweep_dir), run, allocation.share)
    has_begun = any(record.run >= run for record in records.read_records(sweep_dir).values())
    return SweepFolder(str(sweep_dir), settings.resume or has_begun, is_submitted=True)
