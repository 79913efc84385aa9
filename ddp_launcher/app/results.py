"""What the sweeper gets back."""

import contextlib
import functools
import pickle
from typing import Any

from hydra.core.utils import JobReturn, JobRuntime, JobStatus
from omegaconf import DictConfig, OmegaConf

from ddp_launcher.compat.hydra import hydra_state
from ddp_launcher.coordinator.failure import Failure, report
from ddp_launcher.errors import JobError
from ddp_launcher.program.configs import changes_directory, drop_hydra_node, unpack


class LazyJobReturn(JobReturn):
    """Keeps its configs compressed until they are read: as objects, 10,000 jobs' would take a gigabyte."""

    def __init__(
        self,
        status: JobStatus,
        value: object,
        composed: bytes,
        after_run: bytes | None = None,
        *,
        started: bool = True,
    ) -> None:
        self.status, self.return_value = status, value
        self.error = value if isinstance(value, Exception) and status is JobStatus.FAILED else None
        self.started = started
        self.task_name = JobRuntime.instance().get("name")
        self._composed, self._after_run = composed, after_run

    def without_failure(self) -> "LazyJobReturn":
        return LazyJobReturn(JobStatus.COMPLETED, None, self._composed) if self.status is JobStatus.FAILED else self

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
    """The cause of an exception that comes from a rank. A traceback cannot be pickled, so this holds it as text."""


def as_exception(title: str, failure: Failure) -> Exception:
    """The user's own exception, if it can be had."""
    error: Exception = JobError(f"{title} failed: {failure.summary}")
    if failure.raised and failure.raised.pickled:
        with contextlib.suppress(Exception):
            error = pickle.loads(failure.raised.pickled).with_traceback(
                hydra_state.unpack_traceback(failure.raised.frames)
            )
    if failure.detail:
        error.__cause__ = RankTraceback(report(title, failure, None).rstrip())
    return error


def for_the_terminal(error: Exception) -> Exception:
    """Hydra would print a rank's exception below thirty lines of its own frames and ours."""
    if isinstance(error.__cause__, RankTraceback) and hydra_state.prints_errors():
        return JobError(str(error.__cause__))
    return error
