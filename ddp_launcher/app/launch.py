"""Hydra's `launch()`: a batch of overrides in, a `JobReturn` for each out. The sweep ends when its sweeper does."""

import contextlib
import itertools
import logging
import sys
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from hydra.core.utils import JobReturn

from ddp_launcher.app.results import as_exception, for_sweeper, for_the_terminal
from ddp_launcher.app.runner import Runner
from ddp_launcher.compat.hydra import sweeper as sweepers
from ddp_launcher.compose.checks import check_mean_over, check_size
from ddp_launcher.errors import JobError, LauncherError
from ddp_launcher.history.sweep_folder import FULL_DISK, describe_unwritable
from ddp_launcher.lifecycle import JobStatus
from ddp_launcher.search import results_file
from ddp_launcher.steering.control import Control
from ddp_launcher.sweep.sweep import Outcome
from ddp_launcher.system.guest import gc_frozen
from ddp_launcher.system.shortening import JobLabels
from ddp_launcher.system.signals import handling_signals

log = logging.getLogger(__name__)

# In a batch up to this size, all jobs are composed and checked before the first starts.
# In a larger batch, that would keep the devices idle for too long.
_CHECKED_FIRST = 200


class HydraSweep:
    """A `Sweep` as Hydra sees it. It wraps the sweeper's `sweep()`, to handle signals and to close everything after."""

    def __init__(
        self, runner: Runner, control: Control, resources: contextlib.ExitStack, given_jobs: dict[int, list[str]] | None
    ) -> None:
        """`given_jobs` are overrides by job number, which run in place of the sweeper's jobs."""
        self.runner, self._sweep, self._control = runner, runner.sweep, control
        self._resources, self._given_jobs = resources, given_jobs
        self._fatal_error: Exception | None = None
        sweeper = sweepers.find_sweeper()
        self._has_sweeper = sweeper is not None
        # Only the basic sweeper knows beforehand.
        self._is_last_batch = (lambda: True) if given_jobs else getattr(sweeper, "is_done", lambda: False)
        # The basic sweeper would stop at its first batch with a failure, so we raise that failure after its last batch.
        self._hides_failures = bool(sweeper and (given_jobs or sweepers.is_grid(sweeper)))
        if sweeper is None:  # a launcher that is driven by hand lasts as long as its object
            weakref.finalize(self, resources.close)
        else:
            sweepers.wrap_sweep(sweeper, self._run_sweeper)
            sweepers.adapt_if_basic(sweeper, self._sweep.settings.max_jobs, check_size)

    def launch(self, batch: Sequence[Sequence[str]], first_num: int) -> Sequence[JobReturn]:
        with contextlib.nullcontext() if self._has_sweeper else self._handling_signals():
            return self._run_batch(dict(enumerate(batch, first_num)))

    def _run_batch(self, batch: Mapping[int, Sequence[str]]) -> list[JobReturn]:
        sweep, outcomes = self._sweep, dict[int, Outcome]()

        def collect(*, wait: bool) -> None:
            while event := sweep.next_event(wait=wait):
                if isinstance(event, Outcome):
                    outcomes[event.job.position] = event

        if sweep.settings.on_failure == "stop":
            self._raise_fatal_failure()
        self._control.batch_size = len(batch)
        shared = set(next(iter(batch.values()), ())).intersection(*batch.values())
        labels = JobLabels(itertools.chain(*batch.values()), shared)
        with self.runner.batch(len(batch), labels):
            with gc_frozen():
                has_inputs_at_risk, resumed = self.runner.planner.expect(batch), 0
                nums = itertools.takewhile(lambda _: not sweep.is_ending, batch)
                plans = (self.runner.plan(batch[num], num) for num in nums)
                # After `detach`, nobody would see an error in a later job.
                checks_all_first = len(batch) <= _CHECKED_FIRST or sweep.settings.detach or has_inputs_at_risk
                for planned in list(plans) if checks_all_first else plans:
                    if not (sweep.records or self._given_jobs):
                        check_mean_over(planned.job, sweep.settings.mean_over)
                    if kept := sweep.submit(planned):
                        outcomes[planned.job.position], resumed = kept, resumed + 1
                    collect(wait=False)
            if resumed:
                log.info(f"Resuming: {resumed} of these jobs are done already")
            collect(wait=True)
            if len(outcomes) == len(batch) and self._is_last_batch():
                self._note_if_all_started()
        if len(outcomes) < len(batch):  # a failure has stopped the sweep before the rest was composed
            self._raise_fatal_failure()
        hides_failures = self._hides_failures or sweep.settings.on_failure == "ignore"
        return [for_sweeper(outcomes[num], hides_failures=hides_failures) for num in sorted(outcomes)]

    def _run_sweeper(self, arguments: list[str], sweep: Callable[[list[str]], Any]) -> Any:
        try:
            with self._handling_signals(), self._resources:
                results = self._run_batch(self._given_jobs) if self._given_jobs else sweep(arguments)
                self._note_if_all_started()
                self._raise_fatal_failure()
                self._raise_if_suspect()
                return results
        except Exception as error:
            if error is self._fatal_error and (failed := self._sweep.first_failure):
                print(f"Error executing job with overrides: {failed.job.overrides}", file=sys.stderr)  # as Hydra does
            if isinstance(error, OSError) and error.errno in FULL_DISK:  # as the sweeper writes multirun.yaml
                raise LauncherError(describe_unwritable(self._sweep.folder.dir, error)) from None
            if (shorter := for_the_terminal(error)) is error:
                raise
        raise shorter

    def _note_if_all_started(self) -> None:
        if all(record.attempts for record in self._sweep.records):
            self._sweep.folder.note_all_started()

    def _raise_fatal_failure(self) -> None:
        """Raises the first job's failure, if we have hidden it from the sweeper or if on_failure=stop."""
        failed = self._sweep.first_failure
        if failed and (self._hides_failures or self._sweep.settings.on_failure == "stop"):
            self._fatal_error = as_exception(failed)
            raise self._fatal_error

    def _raise_if_suspect(self) -> None:
        """The table, which is printed before this error, has the paths and the ways out."""
        if suspects := [record.job for record in self._sweep.records if record.status is JobStatus.SUSPECT]:
            results_file.move_aside(self._sweep.folder.dir, self._sweep.folder.earlier.run)  # another sweeper's winner
            raise JobError(f"{len(suspects)} of the sweep's jobs may have read another job's file.")

    def _handling_signals(self) -> contextlib.AbstractContextManager[None]:
        def on_signal(signum: int) -> None:
            was_stopped = self._sweep.stop_signal
            self._control.on_signal(signum)
            if self._sweep.stop_signal and not (was_stopped or self.runner.is_in_batch):  # no job has to be waited for
                raise SystemExit(128 + signum)

        return handling_signals(on_signal, self._sweep.settings.grace_s)
