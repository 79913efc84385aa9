"""Letting samplers learn from failures. They ignore a failed trial, and would keep drawing where trials fail."""

import contextlib
import copy
import math
from collections.abc import Container, Iterator, Sequence
from typing import Any

from optuna.storages import BaseStorage
from optuna.trial import FrozenTrial, TrialState


class FailuresAsWorst:
    """Wraps a storage. While a trial is drawn, the `failed` trials read as complete, with the worst possible values.

    What is stored, and what the pruner sees, stays the truth.
    """

    def __init__(self, storage: BaseStorage, directions: Sequence[str]) -> None:
        self.failed: set[int] = set()  # trial numbers
        self._storage, self._is_drawing = storage, False
        self._worst = [math.inf if direction == "minimize" else -math.inf for direction in directions]

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_storage"), name)  # a copy is asked before it has one

    @contextlib.contextmanager
    def drawing(self) -> Iterator[None]:
        self._is_drawing = bool(self.failed)
        try:
            yield
        finally:
            self._is_drawing = False

    def get_all_trials(
        self, study_id: int, deepcopy: bool = True, states: Container[TrialState] | None = None
    ) -> list[FrozenTrial]:
        if not self._is_drawing:
            return self._storage.get_all_trials(study_id, deepcopy=deepcopy, states=states)
        trials = map(self._as_seen, self._storage.get_all_trials(study_id, deepcopy=deepcopy))
        return [trial for trial in trials if states is None or trial.state in states]

    def _as_seen(self, trial: FrozenTrial) -> FrozenTrial:
        if trial.number in self.failed:
            trial = copy.copy(trial)
            trial.state, trial.values = TrialState.COMPLETE, self._worst
        return trial
