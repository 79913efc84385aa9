"""A supervisor forks one attempt's ranks on a node, relays what they say, and outlives all their descendants.

It is a process of its own so that it can clean up after a launcher that was killed, and so that the orphans
it adopts belong to exactly one job.
"""

import contextlib
import dataclasses
import os
import queue
import signal
import threading
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import NoReturn

from ddp_launcher.lifecycle import StopReason
from ddp_launcher.node.supervisor.fence import wait_until_superseded
from ddp_launcher.node.supervisor.output import Relay
from ddp_launcher.protocol import node as m
from ddp_launcher.protocol.rank import Assignment, HangUp, Lagging, ProvisionalResult, WaitingForPruner
from ddp_launcher.protocol.supervisor import Started
from ddp_launcher.system import process
from ddp_launcher.system.channel import Channel
from ddp_launcher.system.inbox import Inbox
from ddp_launcher.system.threads import start_thread

RunRank = Callable[[Assignment, Channel], NoReturn]

_DUMP_WAIT_S = 1  # for ranks to print their stacks
# For the children of ranks that have ended: to end by themselves, as a tracker's service does, and then after SIGTERM.
_LEFTOVER_WAIT_S, _LEFTOVER_GRACE_S = 3, 1
# It frees the shared memory of the others, 2 s after the last of them has gone.
_SHM_MANAGER, _SHM_MANAGER_WAIT_S = "torch_shm_manager", 3
_PRUNE_EVERY_S = 0.1
_KILL_WAIT_S = 30  # a process stuck in a driver may never die


@dataclass
class _Rank:
    number: int
    pid: int
    channel: Channel
    own_end: Channel
    code: int | None = None
    reported: bool = False
    stopped: bool = False
    asked: int = 0  # its last question to the pruner
    answered: int = 0
    spared_until: float = 0  # from the signal that prunes it, unless it asks again


def run_supervisor(node: Channel, run_rank: RunRank) -> NoReturn:
    try:
        os.setsid()
        process.set_name(process.SUPERVISOR_NAME)
        process.adopt_orphans()
        process.resume_at_parents_end()
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        if assignments := node.receive():
            supervisor = Supervisor(node, assignments, run_rank)
            threading.excepthook = lambda _: _exit_after_error(node)  # now that the ranks cannot inherit it
            start = assignments[0].start
            supervisor.watch(start.stamp if start.is_on_cluster else None)
            node.send(m.Ended())
    except BaseException:
        _exit_after_error(node)
    finally:
        os._exit(0)


def _exit_after_error(node: Channel) -> NoReturn:
    try:
        node.send(m.Ended(f"its supervisor failed:\n{traceback.format_exc()}"))
    finally:
        os._exit(1)


class Supervisor:
    def __init__(self, node: Channel, assignments: list[Assignment], run_rank: RunRank) -> None:
        self._node, self._job = node, assignments[0].job.num
        self._relay = Relay(self._job, node.send)
        self._ranks: list[_Rank] = []
        self._events: Inbox[object] = Inbox()
        self._childless = threading.Event()
        self._answer = m.ContinueTrial(0)
        self._stopping = self._killed = False
        self._timers: list[tuple[float, int]] = []  # when to send which signal
        # All forks come before the first thread.
        for assignment in assignments:
            self._ranks.append(self._fork(assignment, run_rank))
        node.send(Started([rank.pid for rank in self._ranks]))

    def _fork(self, assignment: Assignment, run_rank: RunRank) -> _Rank:
        channel, own_end = Channel.pair()
        stdout, stderr = self._relay.open(assignment)
        supervisor = os.getpid()
        if pid := os.fork():
            os.close(stdout)
            os.close(stderr)
            return _Rank(assignment.rank, pid, channel, own_end)
        try:
            os.setsid()
            process.die_with_parent(supervisor)
            for fd, target in ((stdout, 1), (stderr, 2)):
                os.dup2(fd, target)
                os.close(fd)
            if (terminal := assignment.job.terminal) and terminal.stdin:
                with contextlib.suppress(OSError):  # after `su`, it is another user's
                    os.dup2(keyboard := os.open(terminal.stdin, os.O_RDWR | os.O_NOCTTY), 0)
                    os.close(keyboard)
            self._relay.close()
            for other in (self._node, channel, *(end for r in self._ranks for end in (r.channel, r.own_end))):
                other.close()
            run_rank(assignment, own_end)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)

    def watch(self, stamp: m.Stamp | None) -> None:
        relay = start_thread(self._relay.run)
        listeners = [start_thread(self._listen, rank) for rank in self._ranks]
        for helper in (self._reap, self._take_commands, self._take_signals):
            start_thread(helper)
        if stamp:
            start_thread(self._yield_to_successor, stamp)
        while any(rank.code is None for rank in self._ranks) and self._step():
            pass
        self._end_leftovers()
        for rank, listener in zip(self._ranks, listeners, strict=True):
            if rank.code is not None:
                listener.join()
        self._relay.finish()
        relay.join()

    def _step(self) -> bool:
        """Act on one event or timer. False when there is no point in waiting any longer."""
        try:
            timeout = min(self._timers)[0] - time.monotonic() if self._timers else None
            event = self._events.get(timeout=timeout)
        except queue.Empty:
            self._timers.remove(due := min(self._timers))
            self._signal_stop(due[1])
            if due[1] == process.PRUNE and self._running():  # a rank cannot leave its task at every moment
                self._timers.append((time.monotonic() + _PRUNE_EVERY_S, process.PRUNE))
            return due[1] != 0
        self._act_on(event)
        return True

    def _act_on(self, event: object) -> None:
        if isinstance(event, m.Stop):
            self._stop(event)
        elif isinstance(event, m.ContinueTrial | WaitingForPruner):
            self._pass_on_answers(event)
        elif isinstance(event, HangUp):
            for rank in self._running():
                start_thread(rank.channel.send, event)
        elif isinstance(event, m.Signal):
            for rank in self._running():
                self._forward(rank, event.signum)
        elif isinstance(event, m.Resolved | m.Release | m.Verdict):
            for rank in self._running():
                if (rank.number == 0) != isinstance(event, m.Resolved):  # that comes from rank 0; the others are for it
                    # In a thread: a rank that is busy importing would hold us up with a long message.
                    start_thread(rank.channel.send, event)

    def _pass_on_answers(self, event: m.ContinueTrial | WaitingForPruner) -> None:
        """Only to ranks that wait: one that never logs would never read them."""
        if isinstance(event, m.ContinueTrial):
            self._answer = event
        for rank in self._running():
            if rank.answered < rank.asked <= self._answer.answered:
                rank.answered = self._answer.answered
                rank.channel.send(self._answer)

    def _forward(self, rank: _Rank, signum: int) -> None:
        """By default these signals end a process, and the sweep is meant to go on."""
        if process.has_handler(rank.pid, signum):
            process.send_signal(rank.pid, signum)
        else:
            text = f"Ignored {signal.Signals(signum).name}: the script has no handler for it.\n"
            self._node.send(m.Output(self._job, rank.number, True, text))

    def _running(self) -> list[_Rank]:
        return [rank for rank in self._ranks if rank.code is None]

    def _stop(self, stop: m.Stop) -> None:
        """The one way to stop ranks: ask, wait, kill. A repeated stop can only shorten the wait."""
        when = time.monotonic()
        if not self._stopping:
            self._stopping = True
            self._events.put(m.Release())
            if stop.reason is StopReason.TIMEOUT:
                for rank in self._running():
                    rank.stopped = True
                    process.send_signal(rank.pid, process.DUMP_STACKS)
                when += _DUMP_WAIT_S
            self._spare_lagging(stop.question, when + stop.grace_s / 2)
            is_warned = stop.reason is StopReason.ALLOCATION_END and self._warn()
            self._timers.append(
                (when + is_warned * stop.grace_s / 2, process.PRUNE if stop.reason is StopReason.PRUNE else stop.signum)
            )
        when += stop.grace_s + 1e-6
        self._timers += [(when, signal.SIGKILL), (when + _KILL_WAIT_S, 0)]

    def _spare_lagging(self, question: int, until: float) -> None:
        """A rank that has gone in step with rank 0 so far is to leave its task at the same call."""
        for rank in self._running():
            if rank.asked == question - 1 > 0:
                rank.spared_until = until
                rank.channel.send(Lagging(rank.number))

    def _warn(self) -> bool:
        """submitit's users save on SIGUSR2, and Lightning on SIGUSR1. False if no rank handles either."""
        working = [rank for rank in self._running() if not rank.reported]
        for signum in (signal.SIGUSR2, signal.SIGUSR1):
            if any(process.has_handler(rank.pid, signum) for rank in working):
                for rank in working:
                    rank.stopped = True
                    process.send_signal(rank.pid, signum)
                return True
        return False

    def _signal_stop(self, signum: int) -> None:
        self._killed |= signum == signal.SIGKILL
        for rank in self._running():
            # One that has reported is leaving already, through its callbacks and atexit handlers.
            is_lagging = rank.asked <= self._answer.answered and time.monotonic() < rank.spared_until
            if signum == signal.SIGKILL or not (rank.reported or is_lagging):
                rank.stopped = True
                process.send_signal(rank.pid, signum)

    def _end_leftovers(self) -> None:
        """A rank's children may be the ones that train, so in a stop they have the rest of the grace."""
        were_stopped = any(rank.stopped for rank in self._ranks)
        if not self._childless.wait(0.01 if were_stopped else _LEFTOVER_WAIT_S):
            process.signal_descendants(os.getpid(), signal.SIGTERM, spared=_SHM_MANAGER)
            while self._stopping and not self._killed and not self._childless.is_set():
                self._step()
            if not self._childless.wait(_LEFTOVER_GRACE_S):
                process.signal_descendants(os.getpid(), signal.SIGKILL, spared=_SHM_MANAGER)
                self._childless.wait(_SHM_MANAGER_WAIT_S)
        deadline = time.monotonic() + _KILL_WAIT_S
        if not process.IS_LINUX:  # there we adopt no orphans, and know only the ranks' groups
            for rank in self._ranks:
                process.send_signal(-rank.pid, signal.SIGKILL)
        while not self._childless.is_set() and time.monotonic() < deadline:
            process.signal_descendants(os.getpid(), signal.SIGKILL)
            self._childless.wait(0.05)

    def _reap(self) -> None:
        by_pid = {rank.pid: rank for rank in self._ranks}
        with contextlib.suppress(ChildProcessError):
            while True:
                pid, status = os.wait()
                if rank := by_pid.pop(pid, None):
                    rank.code = os.waitstatus_to_exitcode(status)
                    rank.own_end.hang_up()
                    self._events.put(None)
        self._childless.set()
        self._events.put(None)

    def _listen(self, rank: _Rank) -> None:
        result = None
        for event in rank.channel:
            if isinstance(event, WaitingForPruner):
                rank.asked = event.question
                self._events.put(event)
                continue
            if isinstance(event, ProvisionalResult):
                result = event.returned
                continue
            if isinstance(event, m.Returned | m.Raised):
                result = None
            if isinstance(event, m.TaskEnded | m.Returned | m.Raised):
                rank.reported = True
                event = dataclasses.replace(event, stopped=rank.stopped)
                # So that what the rank printed comes before the report.
                self._relay.drain(rank.number, note=getattr(event, "traceback", ""))
            self._node.send(event)
        if rank.code == 0 and result:
            self._node.send(dataclasses.replace(result, stopped=rank.stopped))
        if rank.code is not None:
            self._node.send(m.Exited(rank.number, rank.code, self._relay.drain(rank.number), rank.stopped))

    def _take_commands(self) -> None:
        for command in self._node:
            self._events.put(command)
        # The launcher is gone, and a resumed sweep may want these folders and devices at once.
        self._events.put(m.Stop(StopReason.INTERRUPT, 0, signal.SIGKILL))

    def _yield_to_successor(self, stamp: m.Stamp) -> None:
        wait_until_superseded(stamp)
        self._events.put(m.Stop(StopReason.INTERRUPT, 0, signal.SIGKILL))

    def _take_signals(self) -> None:
        # A scheduler has signalled the whole step. What the ranks return now is not a finished job's value.
        signal.sigwait({signal.SIGINT, signal.SIGTERM})
        for rank in self._ranks:
            rank.stopped = rank.stopped or not rank.reported
