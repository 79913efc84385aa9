"""The life of a rank, from its first instruction to its exit."""

import faulthandler
import os
import pickle
import signal
import sys
from collections.abc import Callable
from typing import NoReturn

from ddp_launcher.compat.import_hook import after_import
from ddp_launcher.compat.signal_hooks import watch_signals
from ddp_launcher.compat.torch.group_hooks import GroupHooks
from ddp_launcher.compat.torch.store_hooks import Place, StoreHooks
from ddp_launcher.program import script, shutdown
from ddp_launcher.program.sources import CapturedSources, imported_of
from ddp_launcher.protocol.node import Imported, Joining
from ddp_launcher.protocol.rank import Assignment, GotSignal, RankChannel
from ddp_launcher.rank import lease
from ddp_launcher.rank.children import Inheritance
from ddp_launcher.rank.collect import sources as collected
from ddp_launcher.rank.listener import Listener
from ddp_launcher.rank.metrics import log as metrics
from ddp_launcher.rank.metrics.pruning import Pruning
from ddp_launcher.rank.metrics.spawned_relay import SpawnedRelay
from ddp_launcher.rank.reporter import Reporter
from ddp_launcher.rank.task.hydra_job import HydraJob
from ddp_launcher.rank.task.whole_script import run_whole_script
from ddp_launcher.rank.watch.file_watch import FileWatch
from ddp_launcher.rank.watch.observer import Observer
from ddp_launcher.rank.watch.original_job import protect
from ddp_launcher.system import process, stacks
from ddp_launcher.system.channel import Channel
from ddp_launcher.system.extras import Extra, off_on_error


def main(channel_fd: int, assignment_fd: int) -> NoReturn:
    """The entry of a cold rank."""
    os.set_inheritable(channel_fd, False)
    with open(assignment_fd, "rb") as file:
        assignment = pickle.load(file)
    run(assignment, Channel(channel_fd))


def run(assignment: Assignment, channel: RankChannel, check_loaded: Callable[[], None] = lambda: None) -> NoReturn:
    pid, last_inherited = os.getpid(), next(reversed(sys.modules))
    program, start = assignment.program, assignment.start
    attempt = f"{assignment.job.run_id}/{start.now}/{start.restart_count}"
    place = Place(start.master_addr, start.master_port, attempt, assignment.rank, assignment.world_size, pid)
    listener = Listener(channel)
    reporter = Reporter(assignment, channel, listener)
    stores = StoreHooks(place, on_joining=lambda: reporter.send(Joining(assignment.rank)))
    # A `Stop` may come while the main thread waits in a collective.
    groups = GroupHooks(on_formed=listener.start, on_extra_off=reporter.send)
    pruning = Pruning(assignment.rank, listener, reporter.send, groups.disconnect)
    observer = Observer(assignment.rank, assignment.world_size, groups, reporter.send)
    listener.on_look = lambda look: reporter.send(observer.look(look))
    metrics.current = metrics_log = metrics.MetricsLog(assignment, reporter, listener, pruning)
    job = HydraJob(assignment, reporter, groups, pruning, after_task=metrics_log.collector.flush)

    def on_loaded() -> None:
        check_loaded()
        script.is_loading = False
        listener.start()
        lease.warn_if_left(assignment)

    ending: BaseException | None = None
    try:
        _set_up_process(assignment)
        with off_on_error(Extra.STACKS, reporter.send):
            faulthandler.enable()
            stacks.allow_dumps()
        _set_up_signals(on_signal=lambda signum: reporter.send(GotSignal(signum)))
        sys.meta_path.insert(0, CapturedSources(program.sources, reporter.warn))
        after_import("torch.distributed", stores.patch)
        after_import("torch.distributed", groups.patch)
        install_collectors = collected.install if assignment.job.collect_metrics else None
        (inheritance := Inheritance(stores, program.sources, install_collectors)).pass_on()
        if install_collectors:
            install_collectors()
        if assignment.world_size == 1:
            SpawnedRelay(metrics_log, inheritance).install()
        with off_on_error(Extra.FILE_CHECKS, reporter.send):
            FileWatch(start.stamp, assignment.job.output_dir, reporter.send).install()
        if assignment.job.original:
            protect(*assignment.job.original, assignment.job.output_dir)
        lease.take(assignment)
        script.is_loading = True
        if program.script and program.script.is_whole:
            run_whole_script(program.script, job, on_loaded)
        else:
            task, differing_overrides = script.load_task(program)
            on_loaded()
            job.run(task, differing_overrides)
    except BaseException as error:
        ending = error
    pruning.has_script_ended = True
    if os.getpid() != pid:  # a child that the task forked, on its way out
        os._exit(shutdown.exit_code(ending))
    metrics_log.finish()
    # The fork server has imported some of the user's own files only if `preload` names them.
    reporter.send(Imported(imported_of(program.sources, "" if program.libraries.requested else last_inherited)))
    ending = job.finish(ending)

    def free_waiting_peers() -> None:
        """A peer that waits for rank 0 in a collective would otherwise never end, and nor would rank 0."""
        if not groups.may_use_nccl:  # an abort could fail this rank, which has done its work
            groups.disconnect()

    def serve_slower_peers() -> None:
        """torchrun's agent keeps the store until the last rank has ended. Here, rank 0 does."""
        if stores.server is not None and assignment.world_size > 1 and not (reporter.has_failed or pruning.is_leaving):
            observer.note_finished()
            reporter.wait_for_peers(on_overdue=free_waiting_peers)

    shutdown.exit_as_python(ending, last_inherited, serve_slower_peers)


def _set_up_process(assignment: Assignment) -> None:
    job, rank, script_name = assignment.job.num, assignment.rank, os.path.basename(assignment.program.argv[0])
    process.set_name(f"python-j{job}r{rank}")
    process.set_title(f"python {script_name} [job {job} rank {rank}]")
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(line_buffering=True)  # type: ignore[union-attr]


def _set_up_signals(on_signal: Callable[[int], None]) -> None:
    # A handler that a preloaded library has set stays.
    for signum, default in ((signal.SIGINT, signal.default_int_handler), (signal.SIGTERM, signal.SIG_DFL)):
        if not callable(signal.getsignal(signum)):
            signal.signal(signum, default)
    for signum in process.USER_SIGNALS:
        if not callable(signal.getsignal(signum)):
            process.ignore_unseen(signum)  # Slurm sends them to every process of a step
    watch_signals((*process.STOP_SIGNALS, *process.USER_SIGNALS), on_signal)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, process.HELD_SIGNALS)
