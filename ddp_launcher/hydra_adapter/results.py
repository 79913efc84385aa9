"""What the sweeper gets back."""

import contextlib
import functools
import inspect
import pickle
from types import TracebackType
from typing import Any

from hydra.core.utils import JobReturn, JobRuntime, JobStatus, run_job
from omegaconf import DictConfig, OmegaConf

from ddp_launcher.coordinator.failure import Failure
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


def as_exception(title: str, failure: Failure) -> Exception:
    """The user's own exception with its traceback and its causes, if they can be had."""
    error: Any = None
    for position, thrown in reversed(list(enumerate(failure.raised.chain if failure.raised else []))):
        earlier, error = error, None
        with contextlib.suppress(Exception):
            # Hydra hides all that lies above run_job, as it does for a job in its own process.
            top = [(run_job.__code__.co_filename, "run_job", run_job.__code__.co_firstlineno)] * (position == 0)
            error = pickle.loads(thrown.pickled).with_traceback(_rebuild_traceback(top + thrown.frames))
            setattr(error, "__cause__" if thrown.has_cause else "__context__", earlier)
    return error if isinstance(error, Exception) else JobError(f"{title} failed: {failure.summary}")


def _rebuild_traceback(frames: list[tuple[str, str, int]]) -> TracebackType | None:
    traceback = None
    for file, function, line in reversed(frames):
        names: dict[str, Any] = {"current_frame": inspect.currentframe}
        if function == "run_job":  # what Hydra 1.4 knows that frame by
            names.update(__name__=run_job.__module__, ret=JobReturn(status=JobStatus.FAILED))
        code = compile("current_frame()", file, "eval").replace(co_name=function, co_firstlineno=line or 1)
        traceback = TracebackType(traceback, eval(code, names), -1, line or 1)
    return traceback
