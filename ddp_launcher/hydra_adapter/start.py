"""From `Launcher.setup()` to a sweep that can take jobs. Followers never return from here."""

import contextlib
import functools
import logging
import os
import secrets
import signal
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from hydra.core.utils import configure_log, setup_globals
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig

from ddp_launcher import protocol as m
from ddp_launcher.backends.peers import members
from ddp_launcher.backends.peers.banner import describe_cluster
from ddp_launcher.backends.peers.engine_watch import end_with_engine
from ddp_launcher.backends.peers.engines import is_from_shell
from ddp_launcher.backends.peers.plan import Plan, make_plan
from ddp_launcher.coordinator.nodes import Nodes
from ddp_launcher.coordinator.scheduler import Scheduler
from ddp_launcher.errors import LauncherError
from ddp_launcher.hydra_adapter.compose import Composer, refuse_saved_key, resolve_settings
from ddp_launcher.hydra_adapter.internals import hydra_state
from ddp_launcher.hydra_adapter.internals.loader import SweepLoader
from ddp_launcher.hydra_adapter.sweep import Sweep
from ddp_launcher.hydra_adapter.sweeper import TiedSweep
from ddp_launcher.node.node import LocalNode, MakeNode
from ddp_launcher.program import script
from ddp_launcher.program.capture import capture_app
from ddp_launcher.program.libraries import choose_libraries
from ddp_launcher.report.console import Console
from ddp_launcher.settings import schema
from ddp_launcher.store.job_store import JobStore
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
    configure_log(config.hydra.hydra_logging, config.hydra.verbose)
    explicit, settings = _read_settings(config)
    plan = make_plan(settings, os.environ, is_from_shell())
    is_first_launcher = plan.task is None or plan.task.rank == 0
    if is_first_launcher and (unsupported := schema.unsupported(settings, os.environ)):
        log.warning(f"Ignoring {', '.join(unsupported)}: hydra/launcher=ddp has no such option.")
    libraries = choose_libraries(settings.preload, app_modules, task)
    app = capture_app(context, task, is_first_launcher)
    console = Console()

    def make_node(info: m.NodeInfo, emit: Callable[[int, m.Event], None]) -> LocalNode:
        return LocalNode(info, app, libraries, settings.start_method, console, emit)

    with contextlib.ExitStack() as resources:
        resources.enter_context(console.taking_log_lines())
        if plan.task:
            end_with_engine(plan.task)
        me = members.describe_self(plan, settings, os.environ)
        followers = _join(plan, me, make_node, settings.grace_s, resources) if plan.most > 1 else None
        served = members.form_nodes(followers.members if followers else [me])
        nodes = Nodes([orders.info for orders in served.values()])
        if banner := describe_cluster(plan, nodes.infos, schema.cluster_sources(explicit, os.environ), os.environ):
            log.info(banner)
        scheduler = Scheduler(nodes, settings, _fewest_nodes(plan, settings, explicit, len(served)))
        with hydra_state.current_job(config):
            store = JobStore(str(config.hydra.sweep.dir), settings.resume)
        resources.callback(store.close)
        _attach_nodes(nodes, served, followers, make_node, resources)
        resources.callback(scheduler.close)
        loader = SweepLoader(context.config_loader, config)
        composer = Composer(loader, app.script, settings.rdzv_id or secrets.token_hex(4))
        sweep = Sweep(context, settings, composer, store, nodes, scheduler, console)
        return TiedSweep(sweep, resources.pop_all())


def _read_settings(config: DictConfig) -> tuple[dict[str, Any], schema.SweepSettings]:
    names = [str(name) for name in config.hydra.launcher]
    schema.refuse_unknown(names)
    refuse_saved_key(config)  # now, before the sweeper writes multirun.yaml
    with hydra_state.current_job(config):
        explicit = resolve_settings(config, names)
    return explicit, schema.read_settings(schema.SweepSettings, explicit, os.environ)


def _join(
    plan: Plan, me: members.Member, make_node: MakeNode, grace_s: float, resources: contextlib.ExitStack
) -> "Followers":
    # Here, since they import torch, which an app on one machine may never need.
    from ddp_launcher.backends.peers.follower import Follower
    from ddp_launcher.backends.peers.join import join
    from ddp_launcher.backends.peers.link import Link

    joined = join(plan, me)
    if isinstance(joined, Link):
        Follower(plan, joined, make_node, grace_s).run()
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


def _attach_nodes(
    nodes: Nodes,
    served: dict[int, m.Serve],
    followers: "Followers | None",
    make_node: MakeNode,
    resources: contextlib.ExitStack,
) -> None:
    for index, (member, orders) in enumerate(served.items()):
        emit = functools.partial(nodes.emit, index)
        if member and followers:
            nodes.attach(followers.make_node(member, orders, emit, functools.partial(nodes.lose, index)))
        else:
            members.take_cpus(orders)
            nodes.attach(local := make_node(orders.info, emit))
            resources.callback(local.close, m.Stop(signal.SIGKILL, 0))
