"""Connecting the parts of a sweep, from `Launcher.setup()` until it can take jobs. Followers never return from here."""

import contextlib
import functools
import importlib.util
import logging
import os
import secrets
from dataclasses import replace
from pathlib import Path

from ddp_launcher.app.dry_run import DryRun
from ddp_launcher.app.folder import open_folder, with_anchored_patterns
from ddp_launcher.app.launch import HydraSweep
from ddp_launcher.app.results import finish_job
from ddp_launcher.app.runner import Runner
from ddp_launcher.app.setup import Setup, capture
from ddp_launcher.backends.base import Backend
from ddp_launcher.backends.launchers import Launchers
from ddp_launcher.backends.peers.plan import make_plan
from ddp_launcher.compat.hydra import hydra_state
from ddp_launcher.compat.hydra.loader import SweepLoader
from ddp_launcher.compose.composer import Composer
from ddp_launcher.errors import LauncherError
from ddp_launcher.history.plan import Planner
from ddp_launcher.node.limits import raised_limits
from ddp_launcher.node.node import Node
from ddp_launcher.program.libraries import must_come_first
from ddp_launcher.protocol.program import Program
from ddp_launcher.report.announce import announce
from ddp_launcher.report.console import Console
from ddp_launcher.restart.rerun import Rerun
from ddp_launcher.settings import schema
from ddp_launcher.settings.backends import RaySettings
from ddp_launcher.steering.control import Control
from ddp_launcher.store.records import read_sweep
from ddp_launcher.store.requests import Resize, taking_requests
from ddp_launcher.store.sweep_info import SweepInfo, read_info
from ddp_launcher.sweep.job_store import JobStore
from ddp_launcher.sweep.loop import Loop
from ddp_launcher.sweep.sweep import Sweep
from ddp_launcher.system.extras import Extra, ExtraOff

log = logging.getLogger(__name__)


def start_sweep(setup: Setup) -> HydraSweep | DryRun:
    config, allocation, rerun = setup.config, setup.invocation.allocation, setup.invocation.rerun
    with contextlib.ExitStack() as resources:
        console, backend, program = _open_backend(setup, resources)
        settings = with_anchored_patterns(setup.settings, program)

        def composer_for(info: SweepInfo) -> Composer:
            return Composer(
                SweepLoader(setup.context.config_loader, config),
                program.script,
                settings.rdzv_id or secrets.token_hex(4),
                backend.nodes_for,
                setup.explicit,
                info,
                rerun=rerun,
                move_sweep_dir=setup.move_sweep_dir,
                job_defaults=backend.job_defaults,
                lacking_variables=backend.lacking_variables,
                shell_setup=allocation.shell_setup if allocation else (),
            )

        if settings.dry_run:
            return DryRun(setup, program, composer_for, resources.pop_all())
        if allocation:
            hydra_state.fix_now(allocation.submitted_at)  # so that `${now:}` is the same after a requeue
            folder, info = allocation.open_folder(settings.resume), read_info(allocation.sweep_dir)
        else:
            folder, info = open_folder(setup, program)
        resources.callback(folder.close)
        composer = composer_for(info)
        planner = (allocation.planner if allocation else Planner)(folder.earlier, composer, settings)
        loop = Loop(settings, backend.placer)
        store = JobStore(folder, loop.post, loop.crash)
        resources.callback(_show_table, console, store, rerun)
        if rerun and rerun.replaces:
            resources.enter_context(rerun.replacing())
        resources.callback(store.close)
        loop.subscribe(store.on_event)
        loop.subscribe(functools.partial(announce, console))
        sweep = Sweep(settings, loop, store, functools.partial(finish_job, setup.context.callbacks))
        try:
            backend.connect(loop, folder)
        finally:
            resources.callback(loop.close)  # the loop closes before the backend, so nodes can still stop their ranks
        control = Control(sweep, allocation)
        resources.push(control.on_sweep_end)
        if allocation and (n_jobs := allocation.current_n_jobs(settings.n_jobs)) != settings.n_jobs:
            control.on_request(Resize(n_jobs or 0, allocation.index), answer=lambda _: None)
        resources.enter_context(taking_requests(folder.dir, control.on_request))
        runner = Runner(sweep, planner, composer, console, is_on_cluster=backend.placer.is_cluster)
        given_jobs = rerun.given_jobs() if rerun else allocation.jobs if allocation else None
        if restart := setup.invocation.restart:
            sweep.on_first_wait = lambda: restart.report_start(len(sweep.records))
        return HydraSweep(runner, control, resources.pop_all(), given_jobs)


def _show_table(console: Console, store: JobStore, rerun: Rerun | None) -> None:
    """After `rerun --replace`, the table that counts is the original sweep's."""
    if store.records and rerun and rerun.replaces:
        console.summary(read_sweep(Path(rerun.sweep_dir)), Path(rerun.sweep_dir))
    elif store.records:
        console.summary(store.folder.saved_records(), store.folder.dir, store.folder.still_damaged())


def _open_backend(setup: Setup, resources: contextlib.ExitStack) -> tuple[Console, Backend, Program]:
    settings, run_command = setup.settings, setup.invocation.run_command
    if setup.invocation.allocation:  # all of srun's tasks form one sweep, so ignore torchrun's rendezvous settings
        settings = replace(
            settings, standalone=False, nnodes=None, master_addr=None, rdzv_backend="static", rdzv_endpoint=None
        )
    is_on_ray = isinstance(setup.backend_settings, RaySettings)
    plan = None if is_on_ray else make_plan(settings, os.environ, setup.invocation.is_from_shell())
    is_first_launcher = not (plan and plan.task and plan.task.rank)
    if is_first_launcher:
        _warn_of_idle_settings(settings)
        setup.warn_if_run_dir_is_idle()
    if settings.start_method == "warm" and (library := must_come_first(setup.app_modules)):
        log.info(ExtraOff(Extra.WARM_START, f"{library} has to be imported before other libraries."))
        settings = replace(settings, start_method="spawn")
    program, environ = capture(setup, is_first_launcher=is_first_launcher)
    console = resources.enter_context(Console())
    resources.enter_context(raised_limits())
    if plan is None:
        return console, _connect_to_ray(setup.backend_settings, settings, program, resources), program
    options, head_start = (run_command.options, run_command.head_start) if run_command else ([], None)
    make_node = functools.partial(Node, program, settings, environ, head_start=head_start)
    restart = setup.invocation.restart
    on_follow = functools.partial(restart.report_start, 0) if restart else lambda: None
    launchers = Launchers(plan, settings, setup.explicit, options, make_node, environ, console, resources, on_follow)
    return console, launchers, program


def _warn_of_idle_settings(settings: schema.SweepSettings) -> None:
    if unsupported := schema.unsupported(settings, os.environ):
        log.warning(f"Ignoring {', '.join(unsupported)}: hydra/launcher=ddp has no such option.")
    for text in schema.without_effect(settings):
        log.warning(text)


def _connect_to_ray(
    own: RaySettings, settings: schema.SweepSettings, program: Program, resources: contextlib.ExitStack
) -> Backend:
    if importlib.util.find_spec("ray") is None:
        raise LauncherError("hydra/launcher=ddp_ray needs Ray: pip install ray")
    from ddp_launcher.backends.ray.backend import RayCluster

    return RayCluster(own, settings, program, resources)
