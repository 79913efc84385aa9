"""What `launch()` and the search both need around a `Sweep`: planned jobs from overrides, and the live view."""

import contextlib
import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from ddp_launcher.compose.checks import check_size
from ddp_launcher.compose.composer import Composer
from ddp_launcher.coordinator.events import MetricsLogged
from ddp_launcher.coordinator.job import Job
from ddp_launcher.history.plan import Planned, Planner
from ddp_launcher.protocol.node import Terminal
from ddp_launcher.report.console import Console
from ddp_launcher.store.record import TrialInfo
from ddp_launcher.sweep.sweep import Sweep
from ddp_launcher.system.shortening import JobLabels

log = logging.getLogger(__name__)


class Runner:
    def __init__(
        self, sweep: Sweep, planner: Planner, composer: Composer, console: Console, *, is_on_cluster: bool
    ) -> None:
        self.sweep, self.planner, self.composer = sweep, planner, composer
        self.is_in_batch = False
        self._console, self._is_on_cluster = console, is_on_cluster
        self._labels: JobLabels | None = None
        self._terminal: Terminal | None = None
        self._expected: tuple[int, int | None] | None = None  # a new batch's arguments, until `Sweep.expect` has them
        self._named_ports: Counter[int] = Counter()

    @contextlib.contextmanager
    def batch(
        self, count: int, labels: JobLabels, at_once: int | None = None, *, is_estimate: bool = False
    ) -> Iterator[None]:
        """Submit up to `count` jobs inside this context. An error leaves it only once those jobs have ended."""
        sweep, progress = self.sweep, self.sweep.settings.progress
        check_size(0 if is_estimate else count, sweep.settings.max_jobs)
        jobs = "jobs" if is_estimate else f"{count} job{'s' * (count != 1)}"
        log.info(f"Launching {jobs} in {sweep.folder.dir}")
        # Ranks on other nodes have no use for this node's terminal.
        self._terminal = None if self._is_on_cluster else self._console.terminal(progress, count)
        self.is_in_batch, self._labels, self._expected = True, labels, (count, at_once)
        if not self.planner.earlier.resumable():  # else there may be nothing to run, and no fork server is needed
            self.composer.on_first_job = self._expect
        try:
            with self._console.showing(sweep.records, None if is_estimate else count, progress):
                try:
                    yield
                except BaseException as error:
                    self._let_running_jobs_finish(error)
                    raise
        finally:
            self.is_in_batch = False
        if sweep.stop_signal:
            raise SystemExit(128 + sweep.stop_signal)

    def plan(
        self, given: Sequence[str], num: int, trial: TrialInfo | None = None, *, must_run: bool = False
    ) -> Planned:
        planned = self.planner.plan(given, num, trial, must_run=must_run)
        if not planned.is_kept:
            self._expect(planned.job)
            if (port := planned.job.demand.port) is not None:
                self._named_ports[port] += 1
                if self._named_ports[port] == 2:
                    log.info(f"Several jobs set MASTER_PORT={port} in hydra.job.env_set, so they take turns.")
        spec = replace(planned.job.spec, terminal=self._terminal)
        return planned.with_job(spec=spec, labels=self._labels, position=num)

    def _expect(self, first: Job) -> None:
        if self._expected:
            self.sweep.expect(first, *self._expected)
            self._expected = None

    def _let_running_jobs_finish(self, error: BaseException) -> None:
        self.sweep.halt()
        if self.sweep.unfinished:  # the error is raised only when they have ended, which may take hours
            log.error(f"No further job starts, and those that run may finish. {error}")
        while event := self.sweep.next_event():
            if isinstance(event, MetricsLogged):
                self.sweep.answer(event, prune=False)
