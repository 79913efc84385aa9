"""Letting `on_job_end` hear how the job ended, which rank 0 cannot tell from its own task."""

import copy
from typing import Any

from hydra.core.utils import JobReturn, JobStatus
from omegaconf import DictConfig

from ddp_launcher.errors import JobError
from ddp_launcher.rank.reporter import Reporter


class CallbacksOfRank0:
    """Stands in for Hydra's callbacks in `run_job`. A call that is left out here is made by the launcher."""

    def __init__(self, callbacks: Any, reporter: Reporter) -> None:
        self._callbacks, self._reporter = callbacks, reporter

    def __getattr__(self, name: str) -> Any:
        return getattr(self._callbacks, name)

    def on_job_end(self, config: DictConfig, job_return: JobReturn, **kwargs: Any) -> None:
        completed = job_return.status is JobStatus.COMPLETED
        if completed:
            self._reporter.pickle_value(job_return.return_value)  # fails the job if that cannot be done
        verdict = self._reporter.ask_for_verdict()
        if verdict is None or not verdict.is_final:
            return
        if completed and verdict.failure:
            job_return = copy.copy(job_return)
            job_return.status, job_return.return_value = JobStatus.FAILED, JobError(verdict.failure)
        self._reporter.calling_callbacks()
        self._callbacks.on_job_end(config=config, job_return=job_return, **kwargs)
