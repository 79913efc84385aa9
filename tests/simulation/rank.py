"""The user's script in one rank. It knows what really happened, which the checks compare with the job's status."""

import signal
from dataclasses import dataclass, field

from ddp_launcher.lifecycle import StopReason
from ddp_launcher.protocol import node as m
from ddp_launcher.protocol.watch import Collective, RankView
from ddp_launcher.system.process import USER_SIGNALS

LOST_PEER = "RuntimeError: [gloo] Connection closed by peer"
FAULTS = ("raises", "hides its error", "loses its store", "crashes", "fails at exit", "skips the group")
ODD_ENDS = (*FAULTS, "hangs", "deadlocks", "raises TrialPruned", "calls os._exit")


@dataclass(frozen=True)
class Script:
    """How a job's ranks behave, in all its attempts."""

    forms_group: bool
    has_callbacks: bool
    on_signal: str | None  # without a handler, or one that "returns", "calls os._exit" or "trains on"
    odd_end_rate: float


@dataclass
class Truth:
    """What really happened in one attempt, on all its nodes."""

    world_size: int
    ranks: list = field(default_factory=list)
    facts: set = field(default_factory=set)

    @property
    def is_complete(self):
        return sum(rank.ran_to_its_end and rank.exit_code == 0 for rank in self.ranks) == self.world_size


class Rank:
    def __init__(self, worker, number):
        self.worker, self.world, self.number = worker, worker.world, number
        self.script, self.truth = worker.script, worker.truth
        self.truth.ranks.append(self)
        self.is_in_task, self.ran_to_its_end, self.exit_code = True, False, None
        self._is_cut_short = self._is_pruned = self._is_released = self._has_raised = False
        self._next_step = self._waits_for = self._code = None
        self.progress_at = self.world.now
        self._end = self._draw_end()
        if self._end == "skips the group":
            self._note(self._end)
            self._then(0.5, self._return)
            return
        if self.script.forms_group:
            worker.emit(m.Joining(number))
        self._then(1.5, self._end_epoch)

    def _draw_end(self):
        if self.worker.node.machine.full_card in self.worker.devices:
            return "raises"
        end = self.world.pick(*ODD_ENDS) if self.world.chance(self.script.odd_end_rate) else "returns"
        is_possible = {
            "hangs": self.worker.job.timeout_s or self.worker.job.fails_on_stall,
            "deadlocks": self.script.forms_group and self.truth.world_size > 1,
            "calls os._exit": self.number,
            "skips the group": self.number and self.script.forms_group,
        }
        return end if is_possible.get(end, True) else "returns"

    def _note(self, fact):
        self.truth.facts.add(fact)
        self.world.seen.add(fact)

    def _then(self, within_s, action, *args):
        """Replaces whatever the rank was about to do."""
        self._waits_for, self._next_step = None, next(self.world.ids)
        self.world.after(self.world.up_to(within_s), self._take_step, self._next_step, action, args)

    def _take_step(self, step, action, args):
        if step == self._next_step and self.exit_code is None:
            self.progress_at = self.world.now
            action(*args)

    def _wait(self, message_type=None):
        self._waits_for, self._next_step = message_type, None

    # The task.

    def _end_epoch(self):
        if self.number == 0 and self.worker.job.spec.watched_metric and not self.worker.stopping.stop:
            self.worker.emit(m.Metrics(0, {"loss": 1.0}, None, question=1))
            self._wait(m.ContinueTrial)
        else:
            self._then(1, self._end_task)

    def _end_task(self):
        if self.script.forms_group and any(peer._end == "skips the group" for peer in self.truth.ranks):
            self._wait()
            return
        if any(peer._end == "deadlocks" for peer in self.truth.ranks):
            self._note("deadlocks")
            if any(peer.ran_to_its_end for peer in self.truth.ranks):  # before the others had started
                self._note("loses its store")
                self._raise(LOST_PEER)
            else:
                self._wait(Collective)
            return
        if self._end != "returns":
            self._note(self._end)
        match self._end:
            case "raises":
                self._raise("ValueError")
            case "loses its store":
                self._raise(LOST_PEER)
            case "hides its error":
                self._raise(self.world.pick("ValueError", LOST_PEER), code=0)
            case "crashes":
                self.exit(-signal.SIGSEGV)
            case "raises TrialPruned":
                self._is_pruned = True
                self.worker.on_pruned(self.number)
                self._return()
            case "calls os._exit":
                self.ran_to_its_end = not (self._is_cut_short or self._is_pruned)
                self.exit(0)
            case "returns" | "fails at exit":
                self._return()

    def _raise(self, text, code=1):
        self.is_in_task, self._has_raised = False, True
        self.worker.report(self.number, m.Raised(self.number, "raised", text, None))
        self._call_callbacks(code)

    def _return(self):
        self.is_in_task, self.ran_to_its_end = False, not (self._is_cut_short or self._is_pruned)
        self._call_callbacks(1 if self._end == "fails at exit" else 0)

    # After the task.

    def _call_callbacks(self, code):
        self._code = code
        if self.number == 0 and self.script.has_callbacks:
            self.worker.report(0, m.TaskEnded())
            self._then(0, self._wait_for_end_answer)
        else:
            self._report_result()

    def _wait_for_end_answer(self):
        self._waits_for = m.EndAnswer
        self.world.after(5, self._take_step, self._next_step, self._report_result, ())

    def _report_result(self):
        if not (self._has_raised or self._is_pruned):
            value = m.Value(b"", self.worker.job.fingerprint, None) if self.number == 0 else None
            self.worker.report(self.number, m.Returned(self.number, self.script.forms_group, value))
        serves_store = self.number == 0 and self.script.forms_group and self.truth.world_size > 1
        if serves_store and not (self._has_raised or self._is_pruned or self._is_released):
            self._wait(m.Release)
        else:
            self._then(0.5, self._shut_down)

    def _shut_down(self):
        if self._code and not self._has_raised:
            self._note("fails at exit")
        self.exit(self._code)

    def exit(self, code):
        if self.exit_code is not None:
            return
        if code and not (self.is_in_task or self._has_raised):
            self._note("dies after its task")
        self.exit_code, self.is_in_task = code, False
        if self.script.forms_group and not self.ran_to_its_end:
            for peer in self.truth.ranks:
                if peer.is_in_task and self.world.chance(0.5):  # else it waits in a collective, as under NCCL
                    peer._then(0.1, peer._raise, LOST_PEER)
        self.worker.on_exit(self.number, code)

    # From outside.

    def view(self):
        if self._waits_for is m.Release:
            return RankView(self.number, remark="has finished")
        if self._waits_for is not Collective:
            return RankView(self.number)
        call = Collective(f"call of rank {self.number}", tuple(range(self.truth.world_size)), "0", number=1)
        return RankView(self.number, waits_in=call, is_blocked=True, pending=(call,))

    def hear(self, message):
        is_stop = isinstance(message, m.Stop)
        if is_stop and self.is_in_task:
            self._note("stopped in its task")
        self._is_released |= is_stop or isinstance(message, m.Release)
        if is_stop and message.reason is StopReason.PRUNE and self.is_in_task:
            self._is_pruned = True
            if self._waits_for or self.world.chance(0.8):  # else it comes to no collective and logs nothing
                self._then(0.3, self._return)
        elif self._waits_for is m.ContinueTrial and (is_stop or isinstance(message, m.ContinueTrial)):
            self._then(1, self._end_task)
        elif self._waits_for is m.Release and self._is_released:
            self._then(0.5, self._shut_down)
        elif self._waits_for is m.EndAnswer and isinstance(message, m.EndAnswer):
            if message.is_final:
                self.worker.emit(m.CallingCallbacks())
                self.worker.launcher.checks.on_callbacks(self.worker.job, message)
            self._next_step = None
            self._report_result()

    def get_signal_from_outside(self, signum):
        self.truth.facts.add("signalled")
        self.get_signal(signum)

    def get_signal(self, signum):
        reaction, is_user_signal = self.script.on_signal, signum in USER_SIGNALS
        if self.exit_code is not None or (is_user_signal and not reaction):
            return
        if signum == signal.SIGKILL or not reaction:
            self.exit(-signum)
            return
        self.worker.on_handled_signal(self.number, signum)
        if self.is_in_task and not self._is_cut_short and not (is_user_signal and reaction == "trains on"):
            self._is_cut_short = True
            if reaction == "returns":
                self._then(0.5, self._return)
            elif reaction == "calls os._exit":
                self._then(0.5, self.exit, 0)
