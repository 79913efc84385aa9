"""A supervisor forks one attempt's ranks on a node, relays their messages, signals them, and reaps them.

It is a process of its own so that it can clean up after a launcher that was killed, and so that the orphans
it adopts belong to exactly one job. Its decisions are in stopping.py.
"""

import contextlib
import functools
import json
import math
import os
import queue
import signal
import threading
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from ddp_launcher.lifecycle import StopReason
from ddp_launcher.node.supervisor.lookout import Lookout
from ddp_launcher.node.supervisor.output import Relay
from ddp_launcher.node.supervisor.stopping import Delivery, Stopping
from ddp_launcher.node.supervisor.usage import UsageMeter
from ddp_launcher.protocol import assert_never
from ddp_launcher.protocol import node as m
from ddp_launcher.protocol.rank import (
    Assignment,
    FromRank,
    GotSignal,
    ProvisionalResult,
    RankChannel,
    TaskEnding,
    ToRank,
)
from ddp_launcher.protocol.supervisor import ForkRanks, Started, SupervisorChannel, SupervisorCommand
from ddp_launcher.protocol.watch import Look, RankView
from ddp_launcher.system import process
from ddp_launcher.system.channel import Channel
from ddp_launcher.system.inbox import Inbox
from ddp_launcher.system.threads import Background, start_thread

RunRank = Callable[[Assignment, RankChannel], NoReturn]

# How long the children of ended ranks get to end by themselves, as a tracker's service does, and then after SIGTERM.
_LEFTOVER_WAIT_S, _LEFTOVER_GRACE_S = 3, 1
# torch starts this helper to free the ranks' shared memory, which it does 2 s after its last client has gone.
_SHM_MANAGER, _SHM_MANAGER_WAIT_S = "torch_shm_manager", 3
_KILL_WAIT_S = 30  # a process that is stuck in a driver may never die
_READ_RECORD_EVERY_S = 0.5
_STOPS_WITH_STACKS = (StopReason.CANCEL, StopReason.TIMEOUT, StopReason.ALLOCATION_END)
_KILL_NOW = m.Stop(StopReason.INTERRUPT, 0, signal.SIGKILL)


def run_supervisor(worker: SupervisorChannel, run_rank: RunRank) -> NoReturn:
    try:
        os.setsid()
        process.set_name(process.SUPERVISOR_NAME)
        process.adopt_orphans()
        process.resume_at_parents_end()
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        if isinstance(request := worker.receive(), ForkRanks):  # otherwise the launcher has gone
            supervisor = Supervisor(worker, request, run_rank)
            threading.excepthook = lambda _: _exit_after_error(worker)  # after the forks, or ranks would inherit it
            supervisor.watch()
            worker.send(m.Ended())
    except BaseException:
        _exit_after_error(worker)
    finally:
        os._exit(0)


def _exit_after_error(worker: SupervisorChannel) -> NoReturn:
    try:
        worker.send(m.Ended(f"its supervisor failed:\n{traceback.format_exc()}"))
    finally:
        os._exit(1)


@dataclass
class _Rank:
    number: int
    pid: int
    channel: Channel[ToRank, FromRank]
    ranks_end: RankChannel  # shut at the rank's exit, since the rank's children may still hold it open
    exit_code: int | None = None

    @functools.cached_property
    def sender(self) -> Background:
        """A rank that does not read its messages must not hold up the supervisor."""
        return Background(on_error=traceback.print_exception)


class Supervisor:
    def __init__(self, worker: SupervisorChannel, request: ForkRanks, run_rank: RunRank) -> None:
        self._worker = worker
        self._job, self._start = request.assignments[0].job, request.assignments[0].start
        self._relay = Relay(self._job.num, worker.send, on_output=lambda rank: self._lookout.note_progress(rank))
        self._commands: Inbox[SupervisorCommand | None] = Inbox()  # None only wakes the main thread
        self._childless = threading.Event()
        self._usage, self._has_devices = UsageMeter(worker.send), request.assignments[0].has_devices
        self._ranks: dict[int, _Rank] = {}
        for assignment in request.assignments:  # all forks come before the first thread
            self._ranks[assignment.rank] = self._fork(assignment, run_rank)
        pids = {number: rank.pid for number, rank in self._ranks.items()}
        sources = request.assignments[0].program.sources
        self._lookout = Lookout(pids, self._tell_rank, self._relay.drain, worker.send, sources)
        self._stopping = Stopping(self._ranks, self._has_handler)
        self._deciding = threading.Lock()  # guards `_stopping`, and is never held during a send, which may block
        # Held from a decision until its events are sent, so that `Signalled` comes before the report that it explains.
        self._reporting = threading.Lock()
        worker.send(Started(list(pids.values())))

    def _fork(self, assignment: Assignment, run_rank: RunRank) -> _Rank:
        channel, ranks_end = Channel[ToRank, FromRank].pair()
        stdout, stderr = self._relay.open(assignment)
        supervisor = os.getpid()
        if pid := os.fork():
            os.close(stdout)
            os.close(stderr)
            return _Rank(assignment.rank, pid, channel, ranks_end)
        try:
            os.setsid()
            process.die_with_parent(supervisor)
            for fd, target in ((stdout, 1), (stderr, 2)):
                os.dup2(fd, target)
                os.close(fd)
            if (terminal := assignment.job.terminal) and terminal.stdin:
                with contextlib.suppress(OSError):  # after `su`, the terminal belongs to another user
                    os.dup2(keyboard := os.open(terminal.stdin, os.O_RDWR | os.O_NOCTTY), 0)
                    os.close(keyboard)
            self._relay.close()
            self._worker.close()
            channel.close()
            for sibling in self._ranks.values():
                sibling.channel.close()
                sibling.ranks_end.close()
            run_rank(assignment, ranks_end)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)

    def watch(self) -> None:
        """Returns when nothing of the attempt is left."""
        relay = start_thread(self._relay.run)
        readers = {number: start_thread(self._read_rank, rank) for number, rank in self._ranks.items()}
        for helper in (self._reap, self._read_worker, self._wait_for_own_signal):
            start_thread(helper)
        self._usage.start(has_devices=self._has_devices)
        if self._start.is_on_cluster:
            start_thread(self._yield_to_next_attempt)
        while self._stopping.running and not self._stopping.has_killed:
            self._step()
        self._end_descendants()
        self._usage.finish()
        for number, reader in readers.items():
            if self._ranks[number].exit_code is not None:
                reader.join()
        self._relay.finish()
        relay.join()

    def _step(self) -> None:
        """Wait for one command or deadline, and act on it."""
        wait_s = self._stopping.next_deadline - time.monotonic()
        with contextlib.suppress(queue.Empty):
            if command := self._commands.get(timeout=None if wait_s == math.inf else wait_s):
                self._carry_out(command)
        with self._deciding:
            self._send_signals(self._stopping.due_signals(time.monotonic()))

    def _carry_out(self, command: SupervisorCommand) -> None:
        match command:
            case m.Signal(signum):
                self._forward(signum)
            case Look():
                self._lookout.answer(command)
            case m.Stop():
                if command.reason in _STOPS_WITH_STACKS and command.grace_s and not self._stopping.stop:
                    self._lookout.log_stacks()
                with self._deciding:
                    self._send_signals(self._stopping.on_stop(command, time.monotonic()))
                self._tell_ranks(command)
            case m.ContinueTrial() | m.Resolved() | m.EndAnswer() | m.Release():
                self._tell_ranks(command)
            case _:
                assert_never(command)

    def _tell_ranks(self, message: ToRank) -> None:
        for number in self._stopping.running:
            self._tell_rank(number, message)

    def _tell_rank(self, number: int, message: ToRank) -> None:
        self._ranks[number].sender.call(self._ranks[number].channel.send, message)

    def _send_signals(self, deliveries: list[Delivery]) -> None:
        for number, signum in deliveries:
            process.send_signal(self._ranks[number].pid, signum)

    def _has_handler(self, number: int, signum: int) -> bool:
        return process.has_handler(self._ranks[number].pid, signum)

    def _forward(self, signum: int) -> None:
        """SIGUSR1 and SIGUSR2 would end a rank that has no handler, and the sweep is meant to go on."""
        for number in self._stopping.running:
            if self._has_handler(number, signum):
                with self._deciding:
                    self._stopping.on_signal(number, signum)  # a handler in C would not tell us
                    self._send_signals([(number, signum)])
            else:
                text = f"Ignored {signal.Signals(signum).name}: the script has no handler for it.\n"
                self._worker.send(m.Output(self._job.num, number, True, text))

    def _end_descendants(self) -> None:
        """A rank's children may be the ones that train, so in a stop they get the rest of the grace period."""
        stop = self._stopping.stop
        is_asked_by_signal = stop is not None and stop.reason is not StopReason.PRUNE
        is_forced = is_asked_by_signal or self._stopping.has_killed
        if not self._childless.wait(0.01 if is_forced else _LEFTOVER_WAIT_S):
            if process.signal_descendants(os.getpid(), signal.SIGTERM, spared=_SHM_MANAGER) and not is_forced:
                text = (
                    f"Job {self._job.num} left a child process running, which was stopped after {_LEFTOVER_WAIT_S} s."
                )
                self._worker.send(m.RankWarning(f"{text} If its work matters, make the script wait for it."))
            while self._commands.qsize():  # if a signal from outside has ended the ranks, the `Stop` came after them
                self._step()
            while self._stopping.stop and not self._stopping.has_killed and not self._childless.is_set():
                self._step()
            if not self._childless.wait(_LEFTOVER_GRACE_S):
                process.signal_descendants(os.getpid(), signal.SIGKILL, spared=_SHM_MANAGER)
                self._childless.wait(_SHM_MANAGER_WAIT_S)
        deadline = time.monotonic() + _KILL_WAIT_S
        if not process.IS_LINUX:  # only Linux lets us adopt orphans; elsewhere we know only the ranks' process groups
            for rank in self._ranks.values():
                process.send_signal(-rank.pid, signal.SIGKILL)
        while not self._childless.is_set() and time.monotonic() < deadline:
            process.signal_descendants(os.getpid(), signal.SIGKILL)
            self._childless.wait(0.05)

    # Each method below runs on a thread of its own, or is called by one that does.

    def _reap(self) -> None:
        by_pid = {rank.pid: rank for rank in self._ranks.values()}
        with contextlib.suppress(ChildProcessError):
            while True:
                pid, status, usage = os.wait4(-1, 0)
                if rank := by_pid.pop(pid, None):
                    self._usage.on_rank_exit(usage)
                    rank.exit_code = os.waitstatus_to_exitcode(status)
                    with self._deciding:
                        self._stopping.on_reaped(rank.number)
                    self._lookout.on_exit(rank.number)
                    rank.ranks_end.hang_up()
                    self._commands.put(None)
        self._childless.set()
        self._commands.put(None)

    def _read_rank(self, rank: _Rank) -> None:
        provisional = None
        for message in rank.channel:
            match message:
                case ProvisionalResult():
                    provisional = message.returned
                case GotSignal(signum):
                    self._decide(functools.partial(self._stopping.on_signal, rank.number, signum))
                case RankView():
                    self._lookout.on_answer(message)
                case m.Collected() if not (message.values or message.best_by):
                    self._lookout.note_progress(rank.number)
                case m.Metrics() | m.Collected():
                    self._lookout.note_progress(rank.number)
                    self._worker.send(message)
                case m.TaskEnded():
                    self._pass_on_report(rank.number, message)
                case m.Returned() | m.Raised():
                    provisional = None
                    self._pass_on_report(rank.number, message)
                case m.Pruned():
                    with self._deciding:
                        self._stopping.on_pruned(rank.number)
                    self._worker.send(message)
                case _:  # for the coordinator alone
                    self._worker.send(message)
        if rank.exit_code == 0 and provisional:
            self._pass_on_report(rank.number, provisional)
        if rank.exit_code is not None:
            stderr_tail = self._relay.drain(rank.number)
            self._decide(functools.partial(self._stopping.on_exit, rank.number, rank.exit_code, stderr_tail))

    def _pass_on_report(self, number: int, report: TaskEnding) -> None:
        # First, so that what the rank has printed comes before its report.
        self._relay.drain(number, note=report.traceback if isinstance(report, m.Raised) else "")
        self._decide(functools.partial(self._stopping.on_report, number, report))
        if isinstance(report, m.Raised) and self._stopping.would_hide(report):
            log = self._job.console_log(number, self._start.restart_count)
            text = f"While job {self._job.num} was stopping, rank {number} {report.summary}\n  Log: {log}"
            self._worker.send(m.RankWarning(text))

    def _decide(self, decision: Callable[[], list[m.Event]]) -> None:
        """Call a method of `Stopping`, and send the events that it returns."""
        with self._reporting:
            with self._deciding:
                events = decision()
            for event in events:
                self._worker.send(event)

    def _read_worker(self) -> None:
        for command in self._worker:
            assert not isinstance(command, ForkRanks)
            self._commands.put(command)
        self._commands.put(_KILL_NOW)  # the launcher is gone, and a resumed sweep may need the folder and the devices

    def _yield_to_next_attempt(self) -> None:
        """The leader cannot stop ranks on a node that it has lost, and two attempts must not share a folder.

        If these ranks can write to the job's folder, we can read its record, which shows a new attempt in advance.
        """
        stamp, is_superseded = self._start.stamp, False
        while not is_superseded:
            time.sleep(_READ_RECORD_EVERY_S)
            with contextlib.suppress(OSError, ValueError, KeyError, TypeError):  # this node may not share the folder
                is_superseded = json.loads(Path(stamp.record_file).read_bytes())["started_at"] > stamp.started_at
        self._commands.put(_KILL_NOW)

    def _wait_for_own_signal(self) -> None:
        signum = signal.sigwait({signal.SIGINT, signal.SIGTERM})
        self._decide(functools.partial(self._stopping.on_own_signal, signum))
