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
from dataclasses import dataclass, replace

from ddp_launcher.coordinator import events, inputs
from ddp_launcher.coordinator.failure import Failure
from ddp_launcher.coordinator.job import Job
from ddp_launcher.history.plan import Planned
from ddp_launcher.lifecycle import JobStatus, StopReason
from ddp_launcher.protocol.node import Stop
from ddp_launcher.settings.schema import SweepSettings
from ddp_launcher.store.metrics import Curve, read_curves
from ddp_launcher.store.record import JobRecord, TrialInfo
from ddp_launcher.sweep.job_store import JobStore
from ddp_launcher.sweep.kept import KeptResults
from ddp_launcher.sweep.loop import Loop
from ddp_launcher.system.inbox import Inbox
from ddp_launcher.system.process import signal_for_ranks

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Outcome:
    """How a job has ended."""

    job: Job
    status: JobStatus
    record: JobRecord
    value: object = None  # what it returned, or else `failure_value` if on_failure=ignore
    failure: Failure | None = None
    config: bytes | None = None  # with the task's own changes
    needs_callbacks: bool = False  # it has started, and no rank 0 has called Hydra's `on_job_end`
    compose: Callable[[], Job] | None = None  # see `Planned.compose`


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
        on_outcome: Callable[[Outcome], None] = lambda outcome: None,
    ) -> None:
        """`on_outcome` is called for each job, also a kept one, before the client gets its outcome."""
        self.settings, self.folder, self.records = settings, store.folder, store.records
        self.unfinished = 0
        self.held: set[int] = set()  # the unfinished jobs that neither run nor wait for a slot; see `events.JobHeld`
        self.is_resized = False  # `hydra-ddp resize` has set the limit, so a search drops its own `n_jobs`
        self.stop_signal: int | None = None  # set once the whole sweep is stopped; the exit code is 128 plus this
        self.first_failure: Outcome | None = None  # of the lowest job number, unless on_failure=ignore
        self.on_first_wait: Callable[[], None] | None = None  # by then, the first jobs are checked and submitted
        self._loop, self._store, self._on_outcome, self._kept = loop, store, on_outcome, KeptResults(store.folder)
        self._events: Inbox[events.JobEnded | _PassedOn | None] = Inbox()
        self._submitted: set[JobRecord] = set()  # the jobs that run now, unlike those whose earlier result is kept
        self._awaited_records = 0
        self._resize_answers: deque[Callable[[events.Resized], None]] = deque()
        self._stacks_answers: defaultdict[int, deque[Callable[[str], None]]] = defaultdict(deque)  # by job
        self._awaits_slot = False
        loop.subscribe(self._queue_for_client)
        loop.on_crash = lambda: self._events.put(None)

    @property
    def is_ending(self) -> bool:
        """Whether a job that is submitted now would not start."""
        return bool(self.stop_signal or (self.first_failure and self.settings.on_failure == "stop"))

    def expect(self, first: Job, count: int, at_once: int | None) -> None:
        """Lets the nodes get ready for this many jobs like the first. `at_once` is the sweeper's own limit."""
        self._loop.post(inputs.ExpectBatch(first, count, at_once))

    def submit(self, planned: Planned) -> Outcome | None:
        """Returns the outcome if an earlier run has finished the job. Otherwise `next_event` returns it later."""
        self._store.add(planned)
        job, record = planned.job, planned.record
        if planned.is_kept:
            return self._keep_result(planned)
        if planned.remark:
            log.warning(f"{job.title} {planned.remark}.")
        self.unfinished += 1
        self._submitted.add(record)
        # The status that the job keeps if the sweep ends before it starts.
        has_failed = record.status is JobStatus.FAILED
        status = record.status if has_failed else JobStatus.INTERRUPTED if record.attempts else JobStatus.WAITING
        self._loop.post(inputs.Submit(job, status, is_suspect=bool(record.suspect_files)))
        return None

    def record_of(self, job: Job) -> JobRecord:
        return self._store.record_of(job)

    def note_rungs(self, job: Job, rungs: str) -> None:
        """In memory. The record is written at the job's next change of status."""
        if (record := self._store.record_of(job)).trial:
            record.trial = replace(record.trial, rungs=rungs)

    def amend_trial(self, record: JobRecord, trial: TrialInfo) -> None:
        """For a job that has ended."""
        record.trial = trial
        self._store.after_writes(record, lambda: self.folder.amend(self.folder.as_saved(record), trial=trial))

    def request_recorded(self, outcome: Outcome) -> None:
        """Asks for one `Recorded` event, when the job's record on disk is up to date."""
        self._awaited_records += 1
        self._store.after_writes(outcome.record, lambda: self._events.put(Recorded(outcome.job)))

    def curves_of(self, record: JobRecord) -> dict[str, Curve]:
        """The job's logged metrics. It waits for the disk, so call it only when no job can wait for an `answer`."""
        if record in self._submitted:
            self._store.after_writes(record, (written := threading.Event()).set)
            written.wait()
        return read_curves(record.metrics_file(self.folder.dir))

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
            isinstance(event, events.MetricsLogged) and self._store.record_of(event.job).trial
        ):
            self._events.put(event)

    @property
    def _value_if_not_done(self) -> object:
        return self.settings.failure_value if self.settings.on_failure == "ignore" else None

    def _load_result(self, ended: events.JobEnded) -> Outcome:
        job, status, failure = ended.job, ended.status, ended.failure
        record, needs_callbacks = self._store.record_of(job), ended.starts > 0 and not ended.callbacks_ran
        if not (ended.result and ended.result.value):
            if status in (JobStatus.PRUNED, JobStatus.CANCELLED):
                log.info(f"{job.title} {status}")
            return Outcome(job, status, record, self._value_if_not_done, failure, None, needs_callbacks)
        returned = "" if ended.result.value.text == "None" else f": {ended.result.value.text}"
        log.info(f"{job.title} {status} in {record.seconds:.1f} s{returned}")
        try:
            value = pickle.loads(ended.result.value.pickled)
        except (Exception, SystemExit) as error:  # unpickling runs the user's code
            # The job and its record stay done. But the sweeper cannot have its value, so the sweep has failed.
            value = self._value_if_not_done
            failure = Failure(f"its return value cannot be unpickled in the launcher: {_describe(error)}")
            log.error(f"{job.title} is {status}, but {failure.summary}")
            if self.settings.on_failure == "stop":
                self.halt()
        return Outcome(job, status, record, value, failure, ended.result.config, needs_callbacks)

    def _keep_result(self, planned: Planned) -> Outcome:
        job, record = planned.job, planned.record
        self._kept.warn_if_setup_differs(planned)
        value = planned.value if record.status in (JobStatus.DONE, JobStatus.SUSPECT) else self._value_if_not_done
        # A grid keeps a failed job only when Slurm has requeued the sweep, and that failure still counts.
        has_failed = record.status is JobStatus.FAILED and not record.trial
        failure = Failure(str(record.failure)) if has_failed else None
        outcome = self._note_failure(Outcome(job, record.status, record, value, failure, compose=planned.compose))
        self._on_outcome(outcome)
        return outcome

    def _note_failure(self, outcome: Outcome) -> Outcome:
        is_first = self.first_failure is None or outcome.job.num < self.first_failure.job.num
        if outcome.failure and is_first and self.settings.on_failure != "ignore":
            self.first_failure = outcome
        return outcome


def _describe(error: BaseException) -> str:
    """`traceback` copes with an exception whose own __str__ raises."""
    return traceback.format_exception_only(error)[-1].strip()
