"""A sweep, as the leader's main thread runs it: batches of overrides in, results out."""

import contextlib
import logging
import pickle
import signal
from collections.abc import Iterable, Iterator, Sequence

from hydra.core.utils import JobReturn, JobStatus
from hydra.types import HydraContext

from ddp_launcher.coordinator.failure import Failure
from ddp_launcher.coordinator.job import Job
from ddp_launcher.coordinator.nodes import Nodes
from ddp_launcher.coordinator.scheduler import Scheduler
from ddp_launcher.coordinator.tracker import Tracker
from ddp_launcher.errors import JobError
from ddp_launcher.hydra_adapter.checks import check_job
from ddp_launcher.hydra_adapter.compose import Composer
from ddp_launcher.hydra_adapter.internals import hydra_state
from ddp_launcher.hydra_adapter.results import LazyJobReturn, as_exception
from ddp_launcher.protocol import Signal
from ddp_launcher.report.console import Console
from ddp_launcher.settings.schema import SweepSettings
from ddp_launcher.store.job_store import JobStore
from ddp_launcher.store.records import JobRecord
from ddp_launcher.system import process
from ddp_launcher.system.guest import gc_frozen
from ddp_launcher.system.signals import handling_signals

log = logging.getLogger(__name__)

Batch = Sequence[Sequence[str]]


class Sweep:
    def __init__(
        self,
        context: HydraContext,
        settings: SweepSettings,
        composer: Composer,
        store: JobStore,
        nodes: Nodes,
        scheduler: Scheduler,
        console: Console,
    ) -> None:
        self._callbacks, self._settings = context.callbacks, settings
        self._composer, self._store = composer, store
        self._nodes, self._scheduler, self._console = nodes, scheduler, console
        self.hides_failures = False  # from a sweeper that would not go on to its next batch
        self._records: list[JobRecord] = []
        self._ahead: dict[tuple[int, tuple[str, ...]], Job] = {}
        self._next_num = 0
        self._named_ports: dict[int, int] = {}
        self._first_failed: JobReturn | None = None
        self._launching = False

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Around the sweeper's whole work."""
        with self.taking_signals():
            try:
                yield
            finally:
                self._console.summary(self._records, self._store.dir)

    def taking_signals(self) -> contextlib.AbstractContextManager[None]:
        return handling_signals(self._on_signal, exit_at_once=lambda: not self._launching)

    def raise_first_failure(self) -> None:
        if self._first_failed:
            _ = self._first_failed.return_value

    def _on_signal(self, signum: int) -> None:
        if signum in process.USER_SIGNALS:
            self._nodes.broadcast(Signal(signum))
            return
        first = self._scheduler.stop_signal is None
        self._scheduler.interrupt(signum)
        if first:
            log.warning(
                f"{signal.Signals(signum).name}: running jobs have {self._settings.grace_s:g} s to save and exit. "
                "Ctrl-C ends them now."
            )

    def compose_ahead(self, batch: Batch) -> None:
        """Stands in for the sweeper's validation, which composes every job only to throw it away."""
        jobs = self._compose(batch, self._next_num)
        with gc_frozen():
            self._ahead = {(job.spec.num, tuple(overrides)): job for overrides, job in zip(batch, jobs, strict=True)}

    def _compose(self, batch: Batch, first_num: int) -> Iterator[Job]:
        self._scheduler.batch_size = max(self._scheduler.batch_size, len(batch))
        for num, overrides in enumerate(batch, first_num):
            if job := self._ahead.pop((num, tuple(overrides)), None):
                yield job
                continue
            job = self._composer.compose(overrides, num)
            check_job(job, self._nodes.infos)
            if num == first_num:  # the fork server imports while the rest is composed
                self._scheduler.warm_up(job)
            yield job

    def launch(self, batch: Batch, first_num: int) -> list[JobReturn]:
        if self._settings.on_failure == "stop":
            self.raise_first_failure()
        log.info(f"Launching {len(batch)} job{'s' * (len(batch) != 1)} in {self._store.dir}")
        self._next_num = first_num + len(batch)
        self._launching = True
        try:
            with self._console.showing(self._records, self._settings.progress):
                results = self._run(self._compose(batch, first_num))
        finally:
            self._launching = False
        if stop_signal := self._scheduler.stop_signal:
            raise SystemExit(128 + stop_signal)
        ordered = [results[num] for num in sorted(results)]
        failed = [result for result in ordered if result.status is JobStatus.FAILED]
        self._first_failed = self._first_failed or next((r for r in failed if r.started), next(iter(failed), None))
        return [result.without_failure() if self.hides_failures else result for result in ordered]

    def _run(self, jobs: Iterable[Job]) -> dict[int, LazyJobReturn]:
        results: dict[int, LazyJobReturn] = {}
        submitted = 0
        try:
            for job in jobs:
                if resumed := self._submit(job):
                    results[job.spec.num] = resumed
                else:
                    submitted += 1
                if self._scheduler.stop_signal:
                    break
            if results:
                log.info(f"Resuming: {len(results)} of these jobs are done already")
        except BaseException:
            self._scheduler.halt()  # a job is bad; those that run may finish
            raise
        finally:
            for _ in range(submitted):
                tracker = self._scheduler.finished.get()
                results[tracker.record.job] = self._collect(tracker)
        return results

    def _submit(self, job: Job) -> LazyJobReturn | None:
        """Gives the result at once if the job is done already."""
        entry = self._store.enter(job)
        self._records.append(entry.record)
        if (folder := self._store.folder(entry)) != job.spec.output_dir:
            job = self._composer.compose(job.given, job.spec.num, folder)
        if entry.record.status == "done":
            try:
                value = self._store.saved_value(entry)
            except Exception as error:
                log.warning(f"Job {job.spec.num} runs again, since its saved value cannot be read: {error}")
            else:
                self._store.save(entry)  # its number may have changed
                return LazyJobReturn(JobStatus.COMPLETED, value, job.spec.config)
        if (port := job.demand.port) is not None:
            self._named_ports[port] = self._named_ports.get(port, 0) + 1
            if self._named_ports[port] == 2:
                log.info(f"Several jobs set MASTER_PORT={port} in hydra.job.env_set, so they take turns.")
        tracker = Tracker(job, entry, self._store, self._console)
        tracker.mark_waiting()
        self._scheduler.submit(tracker)
        return None

    def _collect(self, tracker: Tracker) -> LazyJobReturn:
        """Here and not in a worker, since unpickling and callbacks run the user's code."""
        config = tracker.job.spec.config
        if (result := tracker.result) and result.value:
            try:
                value = pickle.loads(result.value.pickled)
            except Exception as error:
                failure = Failure(f"its return value cannot be unpickled in the launcher: {error!r}")
                self._scheduler.on_failure(tracker, failure)
                tracker.settle(None, failure)
            else:
                log.info(f"{tracker.title} done in {tracker.record.seconds:.1f} s: {result.value.text}")
                return LazyJobReturn(JobStatus.COMPLETED, value, config, result.config)
        if tracker.failure is None:
            skipped = JobError(f"{tracker.title} was not run, since another job failed and on_failure=stop.")
            return LazyJobReturn(JobStatus.FAILED, skipped, config, started=False)
        failed = LazyJobReturn(JobStatus.FAILED, as_exception(tracker.title, tracker.failure), config)
        if tracker.starts and not tracker.callbacks_ran:  # rank 0 was stopped, or died
            with hydra_state.current_job(failed.config):
                self._callbacks.on_job_end(config=failed.config, job_return=failed)
        if self._settings.on_failure == "ignore":
            return LazyJobReturn(JobStatus.COMPLETED, self._settings.failure_value, config)
        return failed
