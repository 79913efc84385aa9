"""A fork server's life: preload, then fork a supervisor on each request. It keeps to one thread."""

import contextlib
import functools
import gc
import os
import resource
import signal
from typing import NoReturn

import psutil

from ddp_launcher.node.fork_server.dependencies import Dependencies
from ddp_launcher.node.fork_server.orphans import kill_orphans
from ddp_launcher.node.fork_server.preload import Preloader
from ddp_launcher.node.supervisor.main import RunRank, run_supervisor
from ddp_launcher.protocol.fork_server import DependsOn, KillOrphans, Preload, Preloaded
from ddp_launcher.rank.cold import exec_cold
from ddp_launcher.system import process
from ddp_launcher.system.channel import Channel


def main(channel_fd: int, launcher: int) -> NoReturn:
    signal.pthread_sigmask(signal.SIG_BLOCK, process.HELD_SIGNALS)
    process.die_with_parent(launcher)
    process.set_name(process.FORK_SERVER_NAME)
    os.set_inheritable(channel_fd, False)
    node = Channel(channel_fd)
    orders: Preload = node.receive()
    # The launcher has raised its own limit. Ranks get the one that the user set.
    resource.setrlimit(resource.RLIMIT_NOFILE, (orders.open_files, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    os.environ.update({name: text for name, text in orders.libraries.set_before.items() if name not in orders.per_rank})
    dependencies = Dependencies(orders.per_rank)
    run_rank: RunRank = exec_cold
    report = Preloaded({}, {})
    if orders.warm:
        report = _warm_up(orders, dependencies, node)
        from ddp_launcher.node.fork_server.forked import run_forked  # it imports Hydra, which a cold fork server spares

        run_rank = functools.partial(run_forked, dependencies)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # the kernel reaps the supervisors
    process.adopt_orphans()
    started_by_imports = psutil.Process().children()
    node.send(report)
    for request in node:
        if isinstance(request, DependsOn):
            node.send(dependencies.includes(request.name))
        elif isinstance(request, KillOrphans):
            kill_orphans(request.supervisor, started_by_imports)
            node.send(request)
        else:
            node.send(_fork(node, run_rank))
    os._exit(0)


def _fork(node: Channel, run_rank: RunRank) -> int | OSError:
    with contextlib.closing(node.receive_channel()) as channel:
        try:
            pid = os.fork()
        except OSError as error:
            return error
        if pid == 0:
            node.close()
            _let_go_of_output()
            run_supervisor(channel, run_rank)
    return pid


def _warm_up(orders: Preload, dependencies: Dependencies, node: Channel) -> Preloaded:
    gc.disable()  # imports make little garbage, and collecting it would take a fifth of their time
    report = Preloader(orders, dependencies).run(lambda: node.receive() or os._exit(0))
    # A collection in a rank would write to every object's header, and so copy the shared pages.
    gc.freeze()
    gc.enable()
    return report


def _let_go_of_output() -> None:
    """The launcher learns of a fork server's end from the end of its output."""
    nowhere = os.open(os.devnull, os.O_WRONLY)
    os.dup2(nowhere, 1)
    os.dup2(nowhere, 2)
    os.close(nowhere)
