"""A job's outcome as Hydra knows it: a `JobReturn`, or an exception."""

import contextlib
import functools
import os
import pickle
from pathlib import Path
from typing import Any

from hydra.core.utils import JobReturn, JobRuntime
from hydra.core.utils import JobStatus as HydraStatus
from omegaconf import DictConfig, OmegaConf

from ddp_launcher.compat.hydra import hydra_state
from ddp_launcher.coordinator.failure import report
from ddp_launcher.errors import JobError
from ddp_launcher.lifecycle import JobStatus
from ddp_launcher.program.configs import changes_directory, drop_hydra_node, in_working_directory, unpack
from ddp_launcher.sweep.sweep import Outcome


class LazyJobReturn(JobReturn):
    """Keeps its configs compressed until they are read: as objects, 10,000 jobs' would take a gigabyte."""

    def __init__(self, status: HydraStatus, value: object, outcome: Outcome) -> None:
        self.status, self.return_value = status, value
        self.task_name = JobRuntime.instance().get("name")
        self._job, self._compose, self._after_run = outcome.job, outcome.compose, outcome.config

    @functools.cached_property
    def _composed(self) -> bytes:
        return (self._compose() if self._compose else self._job).spec.config

    @functools.cached_property
    def config(self) -> DictConfig:
        """As composed, with the `hydra` node."""
        return unpack(self._composed)

    @functools.cached_property
    def cfg(self) -> DictConfig:  # type: ignore[override]
        return unpack(self._after_run) if self._after_run else drop_hydra_node(unpack(self._composed))

    @functools.cached_property
    def hydra_cfg(self) -> DictConfig:  # type: ignore[override]
        config = OmegaConf.masked_copy(self.config, "hydra")
        OmegaConf.set_readonly(config.hydra, True)  # as `run_job` leaves it
        return config

    @functools.cached_property
    def overrides(self) -> Any:  # type: ignore[override]
        return OmegaConf.to_container(self.config.hydra.overrides.task)

    @functools.cached_property
    def working_dir(self) -> str:  # type: ignore[override]
        hydra = self.config.hydra
        return str(hydra.runtime.output_dir if changes_directory(self.config) else hydra.runtime.cwd)


class RankTraceback(Exception):
    """The `__cause__` of a rank's exception. A traceback cannot be pickled, so this holds it as text."""


def for_sweeper(outcome: Outcome, *, hides_failures: bool) -> LazyJobReturn:
    """Hydra knows only COMPLETED and FAILED. A job that was pruned or cancelled must not fail the sweep."""
    has_ended_well = outcome.record.has_result or outcome.status is JobStatus.CANCELLED
    if hides_failures or (has_ended_well and not outcome.failure):
        return LazyJobReturn(HydraStatus.COMPLETED, outcome.value, outcome)
    return LazyJobReturn(HydraStatus.FAILED, as_exception(outcome), outcome)


def finish_job(callbacks: Any, outcome: Outcome) -> None:
    """Does in the launcher what the job's rank 0 has not done."""
    if outcome.record.attempts and not outcome.record.has_result and not outcome.compose:
        with contextlib.suppress(OSError):
            _complete_saved_config(outcome)
    _call_on_job_end(callbacks, outcome)


def _complete_saved_config(outcome: Outcome) -> None:
    """Rank 0 is stopped as soon as another rank fails, perhaps before it has saved the files that a rerun needs."""
    job = LazyJobReturn(HydraStatus.FAILED, None, outcome)
    if (subdir := job.config.hydra.output_subdir) is not None and os.path.isdir(outcome.job.spec.output_dir):
        (folder := Path(outcome.job.spec.output_dir, subdir)).mkdir(parents=True, exist_ok=True)
        for name, part in (("config", "cfg"), ("hydra", "hydra_cfg"), ("overrides", "overrides")):
            if not ((path := folder / f"{name}.yaml").exists() and path.stat().st_size):
                path.write_text(OmegaConf.to_yaml(getattr(job, part)), encoding="utf-8")


def _call_on_job_end(callbacks: Any, outcome: Outcome) -> None:
    """Calls those that rank 0 leaves to the launcher, and all if it was killed or ended before its peers."""
    has_own_end = outcome.failure or outcome.record.has_result
    if not outcome.needs_callbacks:
        callbacks, _ = hydra_state.split_callbacks(callbacks)
    if has_own_end and outcome.record.attempts and hydra_state.has_callbacks(callbacks):
        result = for_sweeper(outcome, hides_failures=False)
        is_folder_here = os.path.isdir(outcome.job.spec.output_dir)  # nodes may share no disk with the launcher
        folder = in_working_directory(result.config) if is_folder_here else contextlib.nullcontext()
        with hydra_state.current_job(result.config), folder:
            callbacks.on_job_end(config=result.config, job_return=result)


def as_exception(outcome: Outcome) -> Exception:
    """The user's own exception, if it can be unpickled."""
    title, failure = outcome.job.title, outcome.failure
    if failure is None:
        return JobError(f"{title} was not run, since another job failed and on_failure=stop.")
    error: Exception = JobError(f"{title} {outcome.status}: {failure.summary}")
    if failure.raised and failure.raised.pickled:
        with contextlib.suppress(Exception, SystemExit):
            frames = hydra_state.unpack_traceback(failure.raised.frames)
            error = pickle.loads(failure.raised.pickled).with_traceback(frames)
    if failure.detail:
        error.__cause__ = RankTraceback(report(title, failure, None).rstrip())
    return error


def for_the_terminal(error: Exception) -> Exception:
    """Hydra would print a rank's exception below thirty lines of frames, and the job's report has shown it."""
    if isinstance(error.__cause__, RankTraceback) and hydra_state.prints_errors():
        return JobError(str(error.__cause__).partition("\n")[0])
    return error
