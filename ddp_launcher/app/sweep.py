"""`launch()`, on the leader's main thread: a batch of overrides in, Hydra's results out.

All of the user's code that the launcher runs, it runs here: resolvers, unpickling and callbacks.
"""

import contextlib
import itertools
import logging
import pickle
import signal
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from hydra.core.utils import JobReturn, JobStatus
from hydra.types import HydraContext

from ddp_launcher.app.checks import check_job, check_size
from ddp_launcher.app.compose import Composer
from ddp_launcher.app.results import LazyJobReturn, as_exception
from ddp_launcher.app.working_directory import WorkingDirectory
from ddp_launcher.backends.slurm.orders import Allocation
from ddp_launcher.compat.hydra import hydra_state
from ddp_launcher.coordinator.coordinator import Coordinator
from ddp_launcher.coordinator.events import JobEnded, MetricsLogged, SlotFree
from ddp_launcher.coordinator.failure import Failure
from ddp_launcher.coordinator.job import Job
from ddp_launcher.coordinator.loop import Loop
from ddp_launcher.errors import JobError, LauncherError
from ddp_launcher.protocol.node import Terminal
from ddp_launcher.report.console import Console
from ddp_launcher.settings.schema import SweepSettings
from ddp_launcher.store import requests
from ddp_launcher.store.job_store import JobStore
from ddp_launcher.store.records import JobRecord
from ddp_launcher.store.submission import is_cancelled
from ddp_launcher.store.sweep_folder import Entry, SweepFolder
from ddp_launcher.system import process
from ddp_launcher.system.guest import gc_frozen

log = logging.getLogger(__name__)

Batch = Sequence[Sequence[str]]

# A batch up to this size is checked whole before any job starts. In a larger one, that would keep the devices idle.
_CHECKED_FIRST = 200
_SAVING_SHARE = 0.8  # of the time from Slurm's warning to its limit; the rest is for ending and requeueing


@dataclass(frozen=True)
class Outcome:
    job: Job
    status: str
    value: object
    record: JobRecord


@dataclass(frozen=True)
class Entered:
    job: Job
    entry: Entry
    is_finished: bool = False  # by an earlier run
    value: object = None


def enter_job(job: Job, folder: SweepFolder, composer: Composer) -> Entered:
    entry = folder.enter(job)
    if (own_folder := folder.job_folder(entry)) != job.spec.output_dir:
        job = replace(composer.compose(job.given, job.num, own_folder), trial=job.trial)
    # A failed trial is a result of its search, where a grid's failed job is work that is left.
    if entry.record.status in folder.final_statuses or (job.trial and entry.record.status == "failed"):
        try:
            return Entered(job, entry, is_finished=True, value=folder.saved_value(entry))
        except LauncherError as reason:
            log.warning(f"Job {job.num} runs again, since {reason}.")
    return Entered(job, entry)


class Sweep:
    def __init__(
        self,
        context: HydraContext,
        settings: SweepSettings,
        composer: Composer,
        loop: Loop,
        store: JobStore,
        console: Console,
        allocation: Allocation | None,
    ) -> None:
        self._callbacks, self._settings, self._composer = context.callbacks, settings, composer
        self._loop, self._store, self._console, self._allocation = loop, store, console, allocation
        self.max_jobs, self.grace_s = settings.max_jobs, settings.grace_s
        self.hides_failures = False  # from a sweeper that would not go on to its next batch
        self._results: dict[int, LazyJobReturn] = {}
        self._shared: frozenset[str] = frozenset()
        self._terminal: Terminal | None = None
        self._working_dir = WorkingDirectory(store.folder.dir)
        self.folder = store.folder
        self._unfinished = self._expected = 0
        self._named_ports: Counter[int] = Counter()
        self._first_failed: LazyJobReturn | None = None
        self._launching = self._is_halted = self._warned_of_size = False
        self._stop_signal: int | None = None

    def on_signal(self, signum: int) -> None:
        if signum in process.USER_SIGNALS:
            self._loop.post(Coordinator.forward_signal, signum)
            return
        if self._allocation and is_cancelled(self.folder.dir):  # `hydra-ddp cancel` has had Slurm send the signal
            self._loop.post(Coordinator.cancel_by_request, None)
        is_first, self._stop_signal = self._stop_signal is None, self._stop_signal or signum
        self._loop.post(Coordinator.interrupt, signum)
        if is_first and not self._launching:
            raise SystemExit(128 + signum)

    @property
    def fatal_failure(self) -> LazyJobReturn | None:
        """One that the sweeper has not seen, or that ends the sweep whatever the sweeper would do."""
        return self._first_failed if self.hides_failures or self._settings.on_failure == "stop" else None

    def on_sweeper_done(self) -> None:
        if all(record.attempts for record in self._store.records):
            self.folder.note_all_started()
        self.raise_fatal_failure()

    def raise_fatal_failure(self) -> None:
        if self.fatal_failure and self.fatal_failure.error:
            raise self.fatal_failure.error

    def take_request(self, name: str) -> bool:
        """On any thread. False if it is for another allocation."""
        allocation = self._allocation
        if name.isdecimal() and not (allocation and allocation.share and int(name) not in allocation.share):
            log.warning(f"Cancelling job {name}.")
            self._loop.post(Coordinator.cancel_by_request, [int(name)])
            return True
        if name != requests.ALL and not (allocation and name == allocation.time_is_up):
            return False
        self._stop_signal = self._stop_signal or signal.SIGTERM
        if allocation and name == allocation.time_is_up:
            self._loop.post(Coordinator.run_out_of_time, _SAVING_SHARE * allocation.orders.settings.signal_delay_s)
        else:
            log.warning("The sweep is cancelled.")
            self._loop.post(Coordinator.cancel_by_request, None)
        return True

    @property
    def is_ending(self) -> bool:
        return bool(self._stop_signal or self._is_halted)

    # For a sweeper that works in batches.

    def launch(self, batch: Mapping[int, Sequence[str]]) -> list[JobReturn]:
        """Takes overrides by job number."""
        if self._settings.on_failure == "stop":
            self.raise_fatal_failure()
        self._shared = frozenset(set(next(iter(batch.values()), ())).intersection(*batch.values()))
        with self.launching(len(batch)), gc_frozen():
            nums = itertools.takewhile(lambda _: not self.is_ending, batch)
            jobs = (self.compose(batch[num], num) for num in nums)
            resumed = 0
            for job in list(jobs) if len(batch) <= _CHECKED_FIRST else jobs:
                resumed += self.submit(job) is not None
                self._collect(wait=False)
            if resumed:
                log.info(f"Resuming: {resumed} of these jobs are done already")
        ordered = [self._results[num] for num in sorted(self._results)]
        if len(ordered) < len(batch):  # the rest was not even composed
            self.raise_fatal_failure()
        return [result.without_failure() if self.hides_failures else result for result in ordered]

    # The steps of that, which a search takes one job at a time.

    @contextlib.contextmanager
    def launching(self, count: int, at_once: int | None = None) -> Iterator[None]:
        """Around up to this many jobs. It is left only when all that were submitted have ended."""
        check_size(count, self.max_jobs)
        log.info(f"Launching {count} job{'s' * (count != 1)} in {self.folder.dir}")
        self._launching, self._results, self._expected = True, {}, min(count, at_once or count)
        # Ranks on other nodes have no use for this one's terminal.
        self._terminal = self._console.terminal(self._settings.progress, count) if not self._loop.is_cluster else None
        try:
            with self._console.showing(self._store.records, count, self._settings.progress):
                try:
                    yield
                except BaseException as error:
                    self._loop.post(Coordinator.halt)
                    if self._unfinished:  # the error itself comes only when they have ended, which may take hours
                        log.error(f"No further job starts, and those that run may finish. {error}")
                    raise
                finally:
                    self._collect(wait=True)
        finally:
            self._launching = False
        if self._stop_signal:
            raise SystemExit(128 + self._stop_signal)
        failed = [self._results[num] for num in sorted(self._results) if self._results[num].error]
        self._first_failed = self._first_failed or next((r for r in failed if r.started), next(iter(failed), None))

    def compose(self, overrides: Sequence[str], num: int) -> Job:
        job = self._composer.compose(overrides, num)
        check_job(job, self._composer.nodes_for(job.demand))
        if self._expected:
            self._loop.post(Coordinator.expect, job, self._expected)
            self._expected = 0
            job = self._composer.verified(job)  # only now, while the fork server starts
        return job

    def submit(self, job: Job, *, watched_metric: str | None = None) -> Outcome | None:
        """Gives an outcome at once if an earlier run has finished the job."""
        entered = enter_job(job, self.folder, self._composer)
        job, entry = entered.job, entered.entry
        self._store.add(entry)
        if entered.is_finished:
            return self._take_up(entered)
        if (port := job.demand.port) is not None:
            self._named_ports[port] += 1
            if self._named_ports[port] == 2:
                log.info(f"Several jobs set MASTER_PORT={port} in hydra.job.env_set, so they take turns.")
        self._unfinished += 1
        spec = replace(job.spec, terminal=self._terminal, watched_metric=watched_metric)
        job = replace(job, spec=spec, shared=self._shared)
        self._loop.post(Coordinator.submit, job, was_interrupted=entry.record.status == "interrupted")
        return None

    def _take_up(self, entered: Entered) -> Outcome:
        job, record = entered.job, entered.entry.record
        self._warn_of_other_size(job, record.world_size)
        self.folder.save(entered.entry)  # its number may have changed
        value = entered.value if record.status == "done" else self._stand_in_value
        self._results[job.num] = LazyJobReturn(JobStatus.COMPLETED, value, job.spec.config)
        if record.status == "failed" and not job.trial and self._settings.on_failure != "ignore":  # before a requeue
            error = JobError(f"{job.title} failed: {record.failure}")
            self._results[job.num] = LazyJobReturn(JobStatus.FAILED, error, job.spec.config)
            if self._settings.on_failure == "stop":
                self._is_halted = True
        return Outcome(job, record.status, value, record)

    def ask_for_slot(self, like: Job) -> None:
        self._loop.post(Coordinator.ask_for_slot, like.demand)

    def answer(self, asked: MetricsLogged, *, prune: bool) -> None:
        self._loop.post(Coordinator.answer, asked.attempt_id, asked.metrics.question or 0, prune=prune)

    def next_news(self, *, wait: bool = True) -> Outcome | MetricsLogged | SlotFree | None:
        news = self._loop.next_news(wait=wait)
        if not isinstance(news, JobEnded):
            return news
        self._unfinished -= 1
        if len(self._store.records) > 1 and news.starts:
            self._working_dir.warn_of_writes(news.job)
        status, self._results[news.job.num] = self._as_job_return(news)
        result = self._results[news.job.num]
        return Outcome(news.job, status, None if result.error else result.return_value, self._store.record_of(news.job))

    @property
    def _stand_in_value(self) -> object:
        """For a job that has no value of its own."""
        return self._settings.failure_value if self._settings.on_failure == "ignore" else None

    def _warn_of_other_size(self, job: Job, before: int | None) -> None:
        if before not in (None, job.world_size) and not self._warned_of_size:
            self._warned_of_size = True
            log.warning(
                f"Job {job.num} is kept, though its world size was {before} and would now be {job.world_size}. "
                "Results depend on that size. To repeat such jobs, run without hydra.launcher.resume."
            )

    def _collect(self, *, wait: bool) -> None:
        while self._unfinished and (news := self.next_news(wait=wait)):
            if isinstance(news, MetricsLogged):
                self.answer(news, prune=False)

    def _as_job_return(self, ended: JobEnded) -> tuple[str, LazyJobReturn]:
        job, failure, config = ended.job, ended.failure, ended.job.spec.config
        if ended.stopped_as:
            log.info(f"{job.title} {ended.stopped_as}")
            stopped = LazyJobReturn(JobStatus.COMPLETED, self._stand_in_value, config)
            return ended.stopped_as, self._tell_callbacks(ended, stopped) if ended.stopped_as == "pruned" else stopped
        if (result := ended.result) and result.value:
            try:
                value = pickle.loads(result.value.pickled)
            except Exception as error:
                failure = Failure(f"its return value cannot be unpickled in the launcher: {error!r}")
                self._loop.post(Coordinator.reject_value, job, failure)
            else:
                log.info(f"{job.title} done in {self._store.record_of(job).seconds:.1f} s: {result.value.text}")
                done = LazyJobReturn(JobStatus.COMPLETED, value, config, result.config)
                return "done", self._tell_callbacks(ended, done)
        if failure is None:
            skipped = JobError(f"{job.title} was not run, since another job failed and on_failure=stop.")
            return "interrupted", LazyJobReturn(JobStatus.FAILED, skipped, config, started=False)
        self._is_halted = self._settings.on_failure == "stop"
        failed = self._tell_callbacks(ended, LazyJobReturn(JobStatus.FAILED, as_exception(job.title, failure), config))
        if self._settings.on_failure == "ignore":
            return "failed", LazyJobReturn(JobStatus.COMPLETED, self._stand_in_value, config)
        return "failed", failed

    def _tell_callbacks(self, ended: JobEnded, result: LazyJobReturn) -> LazyJobReturn:
        """In place of a rank 0 that could not."""
        if ended.starts and not ended.callbacks_ran and hydra_state.has_callbacks(self._callbacks):
            with hydra_state.current_job(result.config):
                self._callbacks.on_job_end(config=result.config, job_return=result)
        return result
