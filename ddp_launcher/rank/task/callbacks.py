"""Letting `on_job_end` hear how the job ended, which rank 0 cannot tell from its own task.

Rank 0 has copies of the launcher's callbacks. One with an `on_multirun_end` may collect the jobs' results, so the
launcher calls `on_job_end` on the original instead; see app/results.py.
"""

import contextlib
import copy
import pickle
from typing import Any

from hydra.core.utils import JobReturn, JobStatus
from omegaconf import DictConfig

from ddp_launcher.compat.hydra import hydra_state
from ddp_launcher.errors import JobError
from ddp_launcher.program import configs
from ddp_launcher.protocol.node import CallingCallbacks
from ddp_launcher.rank.reporter import Reporter


class CallbacksOfRank0:
    """Stands in for Hydra's callbacks in `run_job`. If rank 0 does not call `on_job_end`, the launcher does."""

    def __init__(self, callbacks: Any, reporter: Reporter) -> None:
        self._callbacks, self._reporter = callbacks, reporter
        self._call: tuple[DictConfig, JobReturn, dict[str, Any]] | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._callbacks, name)

    def on_job_start(self, *args: Any, **kwargs: Any) -> None:
        watched = [(each, _state_of(each)) for each in hydra_state.sweep_callbacks(self._callbacks)]
        self._callbacks.on_job_start(*args, **kwargs)
        for callback, before in watched:
            if changed := min((name for name, _ in before.items() ^ _state_of(callback).items()), default=None):
                raise JobError(
                    f"{type(callback).__name__} in hydra.callbacks changes self.{changed} in on_job_start, which runs "
                    "in rank 0. Its on_job_end and on_multirun_end run in the launcher, and would not see that. Keep "
                    "the value in the job's folder, or move on_multirun_end to a callback of its own."
                )

    def on_job_end(self, config: DictConfig, job_return: JobReturn, **kwargs: Any) -> None:
        self._call = config, job_return, kwargs  # kept for `end_job`, since the script may still fail

    def end_job(self) -> None:
        if self._call is None:
            return
        config, job_return, kwargs = self._call
        end_answer = self._reporter.ask_for_end_answer()
        if end_answer is None or not end_answer.is_final:
            return
        if job_return.status is JobStatus.COMPLETED and end_answer.failure:
            job_return = copy.copy(job_return)
            job_return.status, job_return.return_value = JobStatus.FAILED, JobError(end_answer.failure)
        self._reporter.send(CallingCallbacks())
        with hydra_state.current_job(config), configs.in_working_directory(config):
            _, in_rank = hydra_state.split_callbacks(self._callbacks)
            in_rank.on_job_end(config=config, job_return=job_return, **kwargs)


def _state_of(callback: object) -> dict[str, object]:
    state: dict[str, object] = {}
    for name, value in getattr(callback, "__dict__", {}).items():
        state[name] = id(value)
        with contextlib.suppress(Exception):  # a lock, for one, cannot be pickled
            state[name] = pickle.dumps(value)
    return state
