"""From `Launcher.setup()` to a sweep that can take jobs. Followers never return from here."""

import contextlib
import dataclasses
import functools
import logging
import os
import secrets
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from hydra.core.utils import configure_log, setup_globals
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig

from ddp_launcher import protocol as m
from ddp_launcher.backends import local
from ddp_launcher.backends.peers import members
from ddp_launcher.backends.peers.banner import describe_cluster
from ddp_launcher.backends.peers.engine_watch import end_with_engine
from ddp_launcher.backends.peers.engines import is_from_shell
from ddp_launcher.backends.peers.plan import Plan, make_plan
from ddp_launcher.coordinator.coordinator import Coordinator
from ddp_launcher.coordinator.loop import Loop
from ddp_launcher.errors import LauncherError
from ddp_launcher.hydra_adapter import launcher_pass, whole_script
from ddp_launcher.hydra_adapter.compose import Composer, refuse_saved_key, resolve_settings
from ddp_launcher.hydra_adapter.internals import hydra_state
from ddp_launcher.hydra_adapter.internals.loader import SweepLoader
from ddp_launcher.hydra_adapter.master_config import objectives
from ddp_launcher.hydra_adapter.rerun import VARIABLE as RERUN_VARIABLE
from ddp_launcher.hydra_adapter.rerun import Rerun
from ddp_launcher.hydra_adapter.sweep import Sweep
from ddp_launcher.hydra_adapter.sweeper import TiedSweep
from ddp_launcher.node.limits import raised_limits
from ddp_launcher.node.node import MakeNode, Node
from ddp_launcher.program import script
from ddp_launcher.program.capture import capture_program, capture_script
from ddp_launcher.program.libraries import choose_libraries, must_come_first
from ddp_launcher.rank import shutdown
from ddp_launcher.report.announce import announce
from ddp_launcher.report.console import Console
from ddp_launcher.settings import schema
from ddp_launcher.store.job_store import JobStore
from ddp_launcher.store.requests import taking_requests
from ddp_launcher.store.sweep_folder import SweepFolder
from ddp_launcher.store.sweep_info import SweepInfo, write_info
from ddp_launcher.system.guest import fill_standard_descriptors

if TYPE_CHECKING:
    from ddp_launcher.backends.peers.leader import Followers

log = logging.getLogger(__name__)


def start_sweep(context: HydraContext, task: TaskFunction, config: DictConfig, app_modules: list[str]) -> TiedSweep:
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
    explicit, settings = _read_settings(config)
    plan = make_plan(settings, os.environ, is_from_shell())
    is_first_launcher = plan.task is None or plan.task.rank == 0
    if is_first_launcher and (unsupported := schema.unsupported(settings, os.environ)):
        log.warning(f"Ignoring {', '.join(unsupported)}: hydra/launcher=ddp has no such option.")
    if is_first_launcher:
        if not rerun:
            whole_script.choose_folder(config)
        for text in schema.without_effect(settings):
            log.warning(text)
    if settings.start_method == "warm" and (library := must_come_first(app_modules)):
        log.info(f"Ranks start cold, since {library} has to be imported before other libraries.")
        settings = dataclasses.replace(settings, start_method="spawn")
    program, environ = _capture(context, task, settings, app_modules, is_first_launcher)
    make_node = functools.partial(Node, program, settings, environ)
    with contextlib.ExitStack() as resources:
        console = resources.enter_context(Console())
        resources.enter_context(raised_limits())
        if plan.task:
            end_with_engine(plan.task)
        me = members.describe_self(
            plan, settings, environ, launcher_pass.current.options if launcher_pass.current else []
        )
        followers = _join(plan, me, make_node, console, settings.grace_s, resources) if plan.most > 1 else None
        served = members.form_nodes(followers.members if followers else [me])
        nodes = [orders.info for orders in served.values()]
        if banner := describe_cluster(plan, nodes, schema.cluster_sources(explicit, os.environ), os.environ):
            log.info(banner)
        fewest_nodes = _fewest_nodes(plan, settings, explicit, len(nodes))
        with hydra_state.current_job(config):
            folder = SweepFolder(str(config.hydra.sweep.dir), settings.resume)
            resources.callback(folder.close)
            command = [sys.executable, *sys.orig_argv[1:]]
            with contextlib.suppress(OSError):  # the records' own write reports a full disk
                write_info(folder.dir, SweepInfo(command, (program.script or program).cwd, *objectives(config)))

        loop = Loop(settings, fewest_nodes)
        store = JobStore(folder, lambda attempt_id, stamp: loop.post(Coordinator.on_recorded, attempt_id, stamp))
        resources.callback(console.summary, store.records, folder.dir)
        loop.subscribe(store.on_event)
        loop.subscribe(functools.partial(announce, console))
        try:
            members.take_cpus(served[0])
            local.connect(loop, served[0].info, make_node, settings.grace_s, resources)
            if followers:
                followers.connect(loop, served)
        finally:
            resources.callback(loop.close)  # first to run, while the nodes can still stop their ranks

        loader = SweepLoader(context.config_loader, config)
        composer = Composer(loader, program.script, settings.rdzv_id or secrets.token_hex(4), nodes, explicit)
        composer.rerun = rerun
        sweep = Sweep(context, settings, composer, nodes, loop, store, console)
        resources.enter_context(taking_requests(folder.dir, sweep.cancel))
        return TiedSweep(sweep, resources.pop_all(), rerun)


def _capture(
    context: HydraContext, task: TaskFunction, settings: schema.SweepSettings, app_modules: list[str], is_first: bool
) -> tuple[m.Program, Mapping[str, str]]:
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


def _read_settings(config: DictConfig) -> tuple[dict[str, Any], schema.SweepSettings]:
    names = [str(name) for name in config.hydra.launcher]
    schema.refuse_unknown(names)
    refuse_saved_key(config)  # now, before the sweeper writes multirun.yaml
    with hydra_state.current_job(config):
        explicit = resolve_settings(config, names)
    return explicit, schema.read_settings(schema.SweepSettings, explicit, os.environ)


def _join(
    plan: Plan,
    me: members.Member,
    make_node: MakeNode,
    console: Console,
    grace_s: float,
    resources: contextlib.ExitStack,
) -> "Followers":
    # Here, since they import torch, which an app on one machine may never need.
    from ddp_launcher.backends.peers.follower import Follower
    from ddp_launcher.backends.peers.join import join
    from ddp_launcher.backends.peers.link import Link

    joined = join(plan, me)
    if isinstance(joined, Link):
        Follower(plan, joined, make_node, console, grace_s).run()
    resources.push(lambda kind, error, traceback: joined.finish(_finish_for(error)))
    return joined


def _finish_for(error: BaseException | None) -> m.Finish:
    if error is None:
        return m.Finish(0, "")
    if isinstance(error, SystemExit) and isinstance(error.code, int):
        return m.Finish(error.code, "The leader was stopped.")
    return m.Finish(1, f"The sweep failed at the leader: {type(error).__name__}: {error}")


def _fewest_nodes(plan: Plan, settings: schema.SweepSettings, explicit: dict[str, Any], count: int) -> int:
    """How far a job on all nodes may shrink when some are lost."""
    if settings.nnodes is None or plan.most == 1:
        return count
    fewest, most = settings.nnodes
    if not fewest <= count <= most:
        raise LauncherError(
            f"{schema.given('nnodes', explicit, os.environ)}, but the tasks run on {count} node(s). Leave it out, "
            "or set hydra.launcher.nodes_per_job for smaller jobs."
        )
    return fewest
