"""Submit jobs, stop them, and take the next event.

The client is Hydra's `launch()` or the search. It calls `submit` and `next_event` from one thread. Jobs' return values
are unpickled on that thread, since unpickling runs the user's code.
The methods that stop jobs only post a message, so any thread or signal handler may call them.
"""

import logging
import pickle
import signal
import threading
import traceback
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ddp_launcher.coordinator import events, inputs
from ddp_launcher.coordinator.failure import Failure
from ddp_launcher.coordinator.job import Job
from ddp_launcher.lifecycle import JobStatus, StopReason, next_status
from ddp_launcher.protocol.node import Stop
from ddp_launcher.settings.schema import SweepSettings
from ddp_launcher.store.job_store import JobStore
from ddp_launcher.store.metrics import Curve, read_curves
from ddp_launcher.store.records import JobRecord
from ddp_launcher.sweep.loop import Loop
from ddp_launcher.sweep.resume import Entered, MoveJob, enter_job, saved_result, stand_in
from ddp_launcher.system.inbox import Inbox
from ddp_launcher.system.process import signal_for_ranks

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Outcome:
    """How a job has ended."""

    job: Job
    status: JobStatus
    record: JobRecord
    value: object = None  # what it returned; for a job that is not done, `failure_value` if on_failure=ignore
    failure: Failure | None = None
    config: bytes | None = None  # with the task's own changes
    needs_callbacks: bool = False  # it has started, and no rank 0 has called Hydra's `on_job_end`


@dataclass(frozen=True)
class Recorded:
    """The answer to `Sweep.request_recorded`."""

    job: Job


_PassedOn = Recorded | events.MetricsLogged | events.JobHeld | events.SlotFree | events.Resized
Event = Outcome | _PassedOn


class Sweep:
    def __init__(
        self,
        settings: SweepSettings,
        loop: Loop,
        store: JobStore,
        move_job: MoveJob,
        on_outcome: Callable[[Outcome], None] = lambda outcome: None,
    ) -> None:
        """`on_outcome` is called for each job that ends in this run, before `next_event` returns its outcome."""
        self.settings, self.folder, self.records = settings, store.folder, store.records
        self.unfinished = 0
        self.held: set[int] = set()  # the unfinished jobs that neither run nor wait for a slot; see `events.JobHeld`
        self.is_resized = False  # `hydra-ddp resize` has set the limit, so a search drops its own `n_jobs`
        self.stop_signal: int | None = None  # set once the whole sweep is stopped; the exit code is 128 plus this
        self.first_failure: Outcome | None = None  # of the lowest job number, unless on_failure=ignore
        self.on_first_wait: Callable[[], None] | None = None  # by then, the first jobs are checked and submitted
        self._loop, self._store, self._move_job, self._on_outcome = loop, store, move_job, on_outcome
        self._events: Inbox[events.JobEnded | _PassedOn | None] = Inbox()
        self._submitted: set[int] = set()  # the jobs that run now, unlike those whose earlier result is kept
        self._awaited_records = 0
        self._resize_answers: deque[Callable[[events.Resized], None]] = deque()
        self._stacks_answers: defaultdict[int, deque[Callable[[str], None]]] = defaultdict(deque)  # by job
        self._awaits_slot = self._has_warned_of_size = False
        loop.subscribe(self._queue_for_client)
        loop.on_crash = lambda: self._events.put(None)

    @property
    def is_ending(self) -> bool:
        """Whether a job that is submitted now would not start."""
        return bool(self.stop_signal or (self.first_failure and self.settings.on_failure == "stop"))

    @property
    def is_requeued(self) -> bool:
        """Whether a scheduler has restarted the sweep, as after a time limit. Failed jobs then stay failed."""
        return JobStatus.FAILED in self.folder.final_statuses

    def expect(self, first: Job, count: int, at_once: int | None) -> None:
        """Lets the nodes get ready for this many jobs like the first. `at_once` is the sweeper's own limit."""
        self._loop.post(inputs.ExpectBatch(first, count, at_once))

    def submit(self, job: Job, *, must_run: bool = False) -> Outcome | None:
        """Returns the outcome if an earlier run has finished the job. Otherwise `next_event` returns it later."""
        entered = enter_job(job, self.folder, self._move_job, must_run=must_run)
        self._store.add(entered.entry, is_finished=entered.is_finished)
        if entered.is_finished:
            return self._keep_result(entered)
        self.unfinished += 1
        self._submitted.add(entered.job.num)
        self._loop.post(inputs.Submit(entered.job, entered.entry.status_until_started))
        return None

    def keep(self, record: JobRecord, like: Job) -> Outcome | None:
        """Keeps an earlier run's result without composing its job. Returns None if the job has to run again."""
        is_finished, value = saved_result(record, self.folder)
        if not is_finished:
            return None
        job = stand_in(record, self.folder, like)
        self._store.add(entry := self.folder.enter(job), is_finished=True)
        return self._keep_result(Entered(job, entry, is_finished, value))

    def amend_trial(self, job: Job, trial: dict[str, Any]) -> None:
        """Replaces `JobRecord.trial` in memory. The record is written at the job's next change of status."""
        self._store.record_of(job).trial = trial

    def request_recorded(self, job: Job) -> None:
        """Asks for one `Recorded` event, when the job's record on disk is up to date."""
        self._awaited_records += 1
        self._store.after_writes(job.num, lambda: self._events.put(Recorded(job)))

    def curves_of(self, record: JobRecord) -> dict[str, Curve]:
        """The job's logged metrics. It waits for the disk, so call it only when no job can wait for an `answer`."""
        if record.job in self._submitted:
            self._store.after_writes(record.job, (written := threading.Event()).set)
            written.wait()
        return read_curves(self.folder.job_folder(record))

    def request_slot(self, like: Job, count: int = 1) -> None:
        """Asks for one `SlotFree` event, when a job like this could start. A cluster may grow for `count` jobs."""
        if not self._awaits_slot:
            self._awaits_slot = True
            self._loop.post(inputs.RequestSlot(like.demand, count))

    def answer(self, logged: events.MetricsLogged, *, prune: bool) -> None:
        """Gives the pruner's decision to the ranks that wait in `log_metrics`."""
        self._loop.post(inputs.PrunerAnswer(logged.attempt_id, logged.metrics.question or 0, prune))

    def next_event(self, *, wait: bool = True) -> Event | None:
        """Returns None if no job, slot or record is left to wait for, so a client cannot wait for ever."""
        self._loop.raise_if_crashed()
        if not (self.unfinished or self._awaits_slot or self._awaited_records) or not (wait or self._events.qsize()):
            return None
        if wait and (on_first_wait := self.on_first_wait):
            self.on_first_wait = None
            on_first_wait()
        event = self._events.get()
        self._loop.raise_if_crashed()
        if isinstance(event, events.JobEnded):
            self.unfinished -= 1
            self.held.discard(event.job.num)
            outcome = self._note_failure(self._load_result(event))
            self._on_outcome(outcome)
            return outcome
        if isinstance(event, events.SlotFree):
            self._awaits_slot = False
        if isinstance(event, Recorded):
            self._awaited_records -= 1
        return event

    def halt(self) -> None:
        """Start no further job, and let the running jobs finish."""
        self._loop.post(inputs.Halt())

    def stop(self, reason: StopReason, cause: str, signum: int = signal.SIGTERM, grace_s: float | None = None) -> None:
        """Stop all jobs. The log names the `cause`."""
        # Schedulers may deliver one SIGTERM twice, so only a further Ctrl-C skips the grace period.
        if self.stop_signal and signum == signal.SIGINT:
            grace_s = 0
        self.stop_signal = self.stop_signal or signum
        stop = Stop(reason, self.settings.grace_s if grace_s is None else grace_s, signal_for_ranks(signum))
        self._loop.post(inputs.StopSweep(stop, cause))

    def cancel_job(self, num: int) -> None:
        self._loop.post(inputs.CancelJob(num))

    def resize(self, n_jobs: int | None, answer: Callable[[events.Resized], None]) -> None:
        """Lets so many jobs run at once. `answer` is called on the thread of the loop's subscribers."""
        self.is_resized = True
        self._resize_answers.append(answer)
        self._loop.post(inputs.Resize(n_jobs))

    def take_stacks(self, num: int, answer: Callable[[str], None]) -> None:
        """Asks where the job's ranks are. `answer` is called on the thread of the loop's subscribers."""
        self._stacks_answers[num].append(answer)
        self._loop.post(inputs.TakeStacks(num))

    def forward_signal(self, signum: int) -> None:
        self._loop.post(inputs.ForwardSignal(signum))

    def _queue_for_client(self, event: events.SweepEvent) -> None:
        """Only a search needs its jobs' metrics."""
        if isinstance(event, events.StacksTaken):
            self._stacks_answers[event.num].popleft()(event.text)
        if isinstance(event, events.Resized):
            self._resize_answers.popleft()(event)
        if isinstance(event, events.JobHeld):
            self.held.add(event.job.num)
        if isinstance(event, events.JobQueued):
            self.held.discard(event.job.num)
        if isinstance(event, events.JobEnded | events.JobHeld | events.SlotFree | events.Resized) or (
            isinstance(event, events.MetricsLogged) and event.job.trial
        ):
            self._events.put(event)

    @property
    def _value_if_not_done(self) -> object:
        return self.settings.failure_value if self.settings.on_failure == "ignore" else None

    def _load_result(self, ended: events.JobEnded) -> Outcome:
        job, status, failure = ended.job, ended.status, ended.failure
        record, needs_callbacks = self._store.record_of(job), ended.starts > 0 and not ended.callbacks_ran
        if ended.result and ended.result.value:
            try:
                value = pickle.loads(ended.result.value.pickled)
            except (Exception, SystemExit) as error:  # unpickling runs the user's code
                status = next_status(status, StopReason.FAILURE)
                failure = Failure(f"its return value cannot be unpickled in the launcher: {_describe(error)}")
                self._loop.post(inputs.RejectValue(job, failure))
            else:
                returned = "" if ended.result.value.text == "None" else f": {ended.result.value.text}"
                log.info(f"{job.title} done in {record.seconds:.1f} s{returned}")
                return Outcome(job, status, record, value, None, ended.result.config, needs_callbacks)
        if status in (JobStatus.PRUNED, JobStatus.CANCELLED):
            log.info(f"{job.title} {status}")
        return Outcome(job, status, record, self._value_if_not_done, failure, None, needs_callbacks)

    def _keep_result(self, entered: Entered) -> Outcome:
        job, record = entered.job, entered.entry.record
        if record.world_size not in (None, job.world_size) and not self._has_warned_of_size:
            self._has_warned_of_size = True
            log.warning(
                f"Job {job.num} is kept, though its world size was {record.world_size} and would now be "
                f"{job.world_size}. Results depend on that size. "
                "To repeat such jobs, run without hydra.launcher.resume."
            )
        value = entered.value if record.status is JobStatus.DONE else self._value_if_not_done
        # A grid keeps a failed job only when Slurm has requeued the sweep, and that failure still counts.
        has_failed = record.status is JobStatus.FAILED and not job.trial
        return self._note_failure(
            Outcome(job, record.status, record, value, Failure(str(record.failure)) if has_failed else None)
        )

    def _note_failure(self, outcome: Outcome) -> Outcome:
        is_first = self.first_failure is None or outcome.job.num < self.first_failure.job.num
        if outcome.failure and is_first and self.settings.on_failure != "ignore":
            self.first_failure = outcome
        return outcome


def _describe(error: BaseException) -> str:
    """`traceback` copes with an exception whose own __str__ raises."""
    return traceback.format_exception_only(error)[-1].strip()
