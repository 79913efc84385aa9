"""The life of a rank, from its first instruction to its exit."""

import faulthandler
import os
import pickle
import signal
import sys
from collections.abc import Callable
from typing import NoReturn

from ddp_launcher.common import process
from ddp_launcher.common.channel import Channel
from ddp_launcher.common.environ_watch import watching_environ
from ddp_launcher.rank import script
from ddp_launcher.rank.cold import exec_cold
from ddp_launcher.rank.hydra_job import HydraJob
from ddp_launcher.rank.reporter import Reporter
from ddp_launcher.rank.shutdown import quick_exit
from ddp_launcher.rank.torch_hooks import TorchHooks
from ddp_launcher.records.messages import Assignment


def main(channel_fd: int, assignment_fd: int) -> NoReturn:
    """The entry of a cold rank."""
    os.set_inheritable(channel_fd, False)
    with open(assignment_fd, "rb") as file:
        assignment = pickle.load(file)
    _run(assignment, Channel(channel_fd), is_stale=lambda name, value: False)


def run_forked(
    assignment: Assignment,
    channel: Channel,
    set_by_imports: dict[str, str | None],
    is_stale: Callable[[str, str | None], bool],
) -> NoReturn:
    """The entry of a warm rank. `is_stale` tells whether a value comes too late for the template's imports."""
    wanted = {**assignment.environment, **set_by_imports}
    for name in os.environ.keys() | wanted.keys():
        if (value := wanted.get(name)) is None:
            os.environ.pop(name, None)
        elif os.environ.get(name) != value:
            os.environ[name] = value
    # Python's own generator reseeds itself at a fork.
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    _run(assignment, channel, is_stale)


def _run(assignment: Assignment, channel: Channel, is_stale: Callable[[str, str | None], bool]) -> NoReturn:
    def start_over_if_stale(name: str, value: str | None) -> None:
        if os.environ.get(name) != value and is_stale(name, value):
            print(f"Starting cold: the script changes {name}, which libraries read at import.", file=sys.stderr)
            sys.stdout.flush()
            exec_cold(assignment, channel)

    pid = os.getpid()
    inherited_modules = set(sys.modules)
    reporter = Reporter(assignment, channel)
    hooks = TorchHooks(assignment, reporter.joining)
    try:
        _set_up_process()
        hooks.install()
        with watching_environ(on_write=start_over_if_stale):
            task = script.load_task(assignment.app)
        HydraJob(assignment, reporter, hooks).run(task)
        if hooks.serves_peers and not reporter.failed:
            reporter.wait_for_peers()
            hooks.leave_group()
    except BaseException as error:
        if os.getpid() != pid:  # a child that the task forked, on its way out
            os._exit(error.code or 0 if isinstance(error, SystemExit) and not isinstance(error.code, str) else 1)
        reporter.raised(error, callbacks_ran=False)
    quick_exit(1 if reporter.failed else 0, inherited_modules)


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
