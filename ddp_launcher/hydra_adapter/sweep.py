"""`launch()`, on the leader's main thread: a batch of overrides in, Hydra's results out.

All of the user's code that the launcher runs, it runs here: resolvers, unpickling and callbacks.
"""

import logging
import pickle
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from hydra.core.utils import JobReturn, JobStatus
from hydra.types import HydraContext

from ddp_launcher.coordinator.coordinator import Coordinator
from ddp_launcher.coordinator.events import JobEnded
from ddp_launcher.coordinator.failure import Failure
from ddp_launcher.coordinator.job import Job
from ddp_launcher.coordinator.loop import Loop
from ddp_launcher.errors import JobError, LauncherError
from ddp_launcher.hydra_adapter.checks import check_job
from ddp_launcher.hydra_adapter.compose import Composer
from ddp_launcher.hydra_adapter.internals import hydra_state
from ddp_launcher.hydra_adapter.results import LazyJobReturn, as_exception
from ddp_launcher.hydra_adapter.working_directory import WorkingDirectory
from ddp_launcher.protocol import NodeInfo, Terminal
from ddp_launcher.report.console import Console
from ddp_launcher.settings.schema import SweepSettings
from ddp_launcher.store.job_store import JobStore
from ddp_launcher.system import process
from ddp_launcher.system.guest import gc_frozen

log = logging.getLogger(__name__)

Batch = Sequence[Sequence[str]]

# A batch up to this size is checked whole before any job starts. In a larger one, that would keep the devices idle.
_CHECKED_FIRST = 200


class Sweep:
    def __init__(
        self,
        context: HydraContext,
        settings: SweepSettings,
        composer: Composer,
        nodes: list[NodeInfo],
        loop: Loop,
        store: JobStore,
        console: Console,
    ) -> None:
        self._callbacks, self._settings, self._composer, self._nodes = context.callbacks, settings, composer, nodes
        self._loop, self._store, self._console = loop, store, console
        self.max_jobs, self.grace_s = settings.max_jobs, settings.grace_s
        self.hides_failures = False  # from a sweeper that would not go on to its next batch
        self._results: dict[int, LazyJobReturn] = {}
        self._shared: frozenset[str] = frozenset()
        self._terminal: Terminal | None = None
        self._working_dir = WorkingDirectory(store.folder.dir)
        self._unfinished = 0
        self._named_ports: Counter[int] = Counter()
        self._first_failed: LazyJobReturn | None = None
        self._launching = self._is_halted = self._warned_of_size = False
        self._stop_signal: int | None = None

    def on_signal(self, signum: int) -> None:
        if signum in process.USER_SIGNALS:
            self._loop.post(Coordinator.forward_signal, signum)
            return
        is_first, self._stop_signal = self._stop_signal is None, self._stop_signal or signum
        self._loop.post(Coordinator.interrupt, signum)
        if is_first and not self._launching:
            raise SystemExit(128 + signum)

    def refuse_if_too_large(self, jobs: int) -> None:
        if jobs > self.max_jobs:
            raise LauncherError(
                f"This sweep has more jobs than hydra.launcher.max_jobs={self.max_jobs} allows. "
                "Look for a typo in its ranges, or raise that setting."
            )

    @property
    def fatal_failure(self) -> LazyJobReturn | None:
        """One that the sweeper has not seen, or that ends the sweep whatever the sweeper would do."""
        return self._first_failed if self.hides_failures or self._settings.on_failure == "stop" else None

    def on_sweeper_done(self) -> None:
        if all(record.attempts for record in self._store.records):
            self._store.folder.note_all_started()
        self.raise_fatal_failure()

    def raise_fatal_failure(self) -> None:
        if self.fatal_failure and self.fatal_failure.error:
            raise self.fatal_failure.error

    def launch(self, batch: Batch, first_num: int) -> list[JobReturn]:
        if self._settings.on_failure == "stop":
            self.raise_fatal_failure()
        self.refuse_if_too_large(len(batch))
        log.info(f"Launching {len(batch)} job{'s' * (len(batch) != 1)} in {self._store.folder.dir}")
        self._launching, self._results = True, {}
        self._shared = frozenset(set(batch[0]).intersection(*batch) if batch else ())
        # Ranks on other nodes have no use for this one's terminal.
        self._terminal = self._console.terminal(self._settings.progress, len(batch)) if len(self._nodes) == 1 else None
        try:
            with self._console.showing(self._store.records, self._settings.progress):
                self._run(batch, first_num)
        finally:
            self._launching = False
        if self._stop_signal:
            raise SystemExit(128 + self._stop_signal)
        ordered = [self._results[num] for num in sorted(self._results)]
        failed = [result for result in ordered if result.status is JobStatus.FAILED]
        self._first_failed = self._first_failed or next((r for r in failed if r.started), next(iter(failed), None))
        if len(ordered) < len(batch):  # the rest was not even composed
            self.raise_fatal_failure()
        return [result.without_failure() if self.hides_failures else result for result in ordered]

    def _run(self, batch: Batch, first_num: int) -> None:
        try:
            with gc_frozen():
                jobs = self._compose(batch, first_num)
                self._submit_all(list(jobs) if len(batch) <= _CHECKED_FIRST else jobs)
        except BaseException as error:
            self._loop.post(Coordinator.halt)
            if self._unfinished:  # the error itself comes only when they have ended, which may be hours from now
                log.error(f"No further job starts, and those that run may finish. {error}")
            raise
        finally:
            self._collect(wait=True)

    def _compose(self, batch: Batch, first_num: int) -> Iterator[Job]:
        for num, overrides in enumerate(batch, first_num):
            if self._stop_signal or self._is_halted:
                return
            job = self._composer.compose(overrides, num)
            check_job(job, self._nodes)
            if num == first_num:
                self._loop.post(Coordinator.expect, job, len(batch))
                job = self._composer.verified(job)  # only now, while the fork server starts
            yield job

    def _submit_all(self, jobs: Iterable[Job]) -> None:
        resumed = 0
        for job in jobs:
            resumed += not self._submit(job)
            self._collect(wait=False)
        if resumed:
            log.info(f"Resuming: {resumed} of these jobs are done already")

    def _submit(self, job: Job) -> bool:
        """False if an earlier run has done the job."""
        sweep_folder, entry = self._store.folder, self._store.enter(job)
        if (folder := sweep_folder.job_folder(entry)) != job.spec.output_dir:
            job = self._composer.compose(job.given, job.num, folder)
        if entry.record.status == "done":
            try:
                value = sweep_folder.saved_value(entry)
            except LauncherError as reason:
                log.warning(f"Job {job.num} runs again, since {reason}.")
            else:
                self._warn_of_other_size(job, entry.record.world_size)
                sweep_folder.save(entry)  # its number may have changed
                self._results[job.num] = LazyJobReturn(JobStatus.COMPLETED, value, job.spec.config)
                return False
        if (port := job.demand.port) is not None:
            self._named_ports[port] += 1
            if self._named_ports[port] == 2:
                log.info(f"Several jobs set MASTER_PORT={port} in hydra.job.env_set, so they take turns.")
        self._unfinished += 1
        job = replace(job, spec=replace(job.spec, terminal=self._terminal), shared=self._shared)
        self._loop.post(Coordinator.submit, job, was_interrupted=entry.record.status == "interrupted")
        return True

    def _warn_of_other_size(self, job: Job, before: int | None) -> None:
        if before not in (None, job.world_size) and not self._warned_of_size:
            self._warned_of_size = True
            log.warning(
                f"Job {job.num} is kept, though its world size was {before} and would now be {job.world_size}. "
                "Results depend on that size. To repeat such jobs, run without hydra.launcher.resume."
            )

    def _collect(self, *, wait: bool) -> None:
        while self._unfinished and (ended := self._loop.next_ended(wait=wait)):
            self._unfinished -= 1
            if len(self._store.records) > 1 and ended.starts:
                self._working_dir.warn_of_writes(ended.job)
            self._results[ended.job.num] = self._as_job_return(ended)

    def _as_job_return(self, ended: JobEnded) -> LazyJobReturn:
        job, failure, config = ended.job, ended.failure, ended.job.spec.config
        if (result := ended.result) and result.value:
            try:
                value = pickle.loads(result.value.pickled)
            except Exception as error:
                failure = Failure(f"its return value cannot be unpickled in the launcher: {error!r}")
                self._loop.post(Coordinator.reject_value, job, failure)
            else:
                log.info(f"{job.title} done in {self._store.record_of(job).seconds:.1f} s: {result.value.text}")
                return self._tell_callbacks(ended, LazyJobReturn(JobStatus.COMPLETED, value, config, result.config))
        if failure is None:
            skipped = JobError(f"{job.title} was not run, since another job failed and on_failure=stop.")
            return LazyJobReturn(JobStatus.FAILED, skipped, config, started=False)
        self._is_halted = self._settings.on_failure == "stop"
        failed = self._tell_callbacks(ended, LazyJobReturn(JobStatus.FAILED, as_exception(job.title, failure), config))
        if self._settings.on_failure == "ignore":
            return LazyJobReturn(JobStatus.COMPLETED, self._settings.failure_value, config)
        return failed

    def _tell_callbacks(self, ended: JobEnded, result: LazyJobReturn) -> LazyJobReturn:
        """In place of a rank 0 that could not."""
        if ended.starts and not ended.callbacks_ran and hydra_state.has_callbacks(self._callbacks):
            with hydra_state.current_job(result.config):
                self._callbacks.on_job_end(config=result.config, job_return=result)
        return result
