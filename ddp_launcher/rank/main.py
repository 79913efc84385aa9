"""The life of a rank, from its first instruction to its exit."""

import faulthandler
import os
import pickle
import signal
import sys
from typing import NoReturn

from ddp_launcher.program import script
from ddp_launcher.protocol import Assignment
from ddp_launcher.rank import lease
from ddp_launcher.rank.hydra_job import HydraJob
from ddp_launcher.rank.reporter import Reporter
from ddp_launcher.rank.shutdown import quick_exit
from ddp_launcher.rank.torch_hooks import TorchHooks
from ddp_launcher.system import process
from ddp_launcher.system.channel import Channel


def main(channel_fd: int, assignment_fd: int) -> NoReturn:
    """The entry of a cold rank."""
    os.set_inheritable(channel_fd, False)
    with open(assignment_fd, "rb") as file:
        assignment = pickle.load(file)
    run(assignment, Channel(channel_fd))


def run(assignment: Assignment, channel: Channel) -> NoReturn:
    pid = os.getpid()
    last_inherited = next(reversed(sys.modules))
    reporter = Reporter(assignment, channel)
    hooks = TorchHooks(assignment, reporter.joining)
    try:
        _set_up_process()
        hooks.install()
        lease.take(assignment)
        task = script.load_task(assignment.program)
        lease.warn_if_left(assignment)
        HydraJob(assignment, reporter, hooks).run(task)
        if not reporter.failed:
            if hooks.serves_peers:
                reporter.wait_for_peers()
            hooks.leave_group()
    except BaseException as error:
        if os.getpid() != pid:  # a child that the task forked, on its way out
            os._exit(error.code or 0 if isinstance(error, SystemExit) and not isinstance(error.code, str) else 1)
        reporter.raised(error)
    quick_exit(1 if reporter.failed else 0, last_inherited)


def _set_up_process() -> None:
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    faulthandler.enable()
    faulthandler.register(process.DUMP_STACKS, all_threads=True)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    for signum in process.USER_SIGNALS:
        signal.signal(signum, _note_unhandled)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, process.HELD_SIGNALS)


def _note_unhandled(signum: int, _frame: object) -> None:
    """By default these signals end a process, and the sweep is meant to go on."""
    os.write(2, f"Ignored {signal.Signals(signum).name}: the script has no handler for it.\n".encode())
