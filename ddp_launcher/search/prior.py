"""`sampler=prior`: the config's own values first, then draws near those, near the best trial, and from anywhere.

The mix follows PriorBand (arXiv 2306.12370). All that the sampler knows is in the study's trials, so it can resume.
"""

import math
import random
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from optuna import Study
from optuna.distributions import BaseDistribution
from optuna.samplers import BaseSampler
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, TrialState

from ddp_launcher.results.objective import pareto_front
from ddp_launcher.search.axis import Axis, axis_of

# Chosen with `make bench-search`. Distances are in units of a key's whole range.
_ANYWHERE = 0.2  # the share of draws from the whole space
_NEAR_CONFIG = 0.1  # the share of draws near the config; the rest are near the best trial, once there is one
_CONFIG_DEVIATION = 0.2  # of the noise that moves each of the config's keys
_BEST_DEVIATION = 0.3
_MOVED_KEYS = 0.4  # the share of the best trial's keys that a draw moves
_CANDIDATES = 16  # for each trial, of which the one that is drawn is likely new and unlikely to fail
_FAILURE_REACH = 0.1  # how far along a key a trial says something about failures


@dataclass
class _Candidate:
    """A whole draw. A custom space may ask for any key at any time, so a key's value is drawn when first needed."""

    centre: Mapping[str, Any]  # a key that it lacks is drawn from anywhere
    deviation: float = 0.0
    kept: Collection[str] = ()  # keys that get no noise
    values: dict[str, Any] = field(default_factory=dict)

    def value(self, name: str, axis: Axis, rng: random.Random) -> Any:
        with suppress(KeyError, ValueError):  # a custom space may also have changed the key's range
            return axis.find(self.values[name])
        try:
            value = axis.find(self.centre[name])
        except (KeyError, ValueError):
            return axis.anywhere(rng)
        return axis.near(value, self.deviation, rng) if self.deviation and name not in self.kept else value


class PriorSampler(BaseSampler):
    def __init__(self, prior: Mapping[str, Any], seed: int | None = None, foreign: Collection[int] = ()) -> None:
        """`prior[name]` gives the config's value for one of Optuna's parameter names, or raises KeyError.

        `foreign` are the numbers of the trials that other searches have left in a stored study.
        """
        self._prior, self._rng, self._foreign = prior, random.Random(seed), foreign
        self._drawing: tuple[int, _Candidate] | None = None  # for the trial with this number

    def is_prior(self, study: Study, trial: FrozenTrial) -> bool:
        """Whether this is the trial of the config's own values: it is, unless this search has had them before."""
        earlier = (each for each in study.get_trials(deepcopy=False) if each.number < trial.number)
        return not any(self._has_the_configs_values(each) for each in earlier if each.number not in self._foreign)

    def infer_relative_search_space(self, study: Study, trial: FrozenTrial) -> dict[str, BaseDistribution]:
        return {}

    def sample_relative(
        self, study: Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> dict[str, Any]:
        return {}

    def sample_independent(
        self, study: Study, trial: FrozenTrial, param_name: str, param_distribution: BaseDistribution
    ) -> Any:
        if self._drawing is None or self._drawing[0] != trial.number:
            self._drawing = trial.number, _Candidate(self._prior) if self.is_prior(study, trial) else self._pick(study)
        return self._drawing[1].value(param_name, axis_of(param_distribution), self._rng)

    def _has_the_configs_values(self, trial: FrozenTrial) -> bool:
        for name, value in trial.params.items():
            with suppress(KeyError, ValueError):
                if axis_of(trial.distributions[name]).find(self._prior[name]) != value:
                    return False
        return bool(trial.params)

    def _pick(self, study: Study) -> _Candidate:
        trials = [each for each in study.get_trials(deepcopy=False) if each.params and each.state != TrialState.FAIL]
        distributions = {name: each for trial in trials for name, each in trial.distributions.items()}
        axes = {name: axis_of(each) for name, each in distributions.items()}
        failed = [each for each in trials if _has_failed(each, study.directions)]
        worked = [each for each in trials if _has_run(each) and not _has_failed(each, study.directions)]
        complete = (each for each in worked if each.state == TrialState.COMPLETE)
        front = pareto_front(complete, lambda each: _losses(each, study.directions))

        candidates: list[_Candidate] = []
        for _ in range(_CANDIDATES):
            candidate = self._candidate(front, len(trials))
            candidate.values = {name: candidate.value(name, axis, self._rng) for name, axis in axes.items()}
            if not any(each.params.items() <= candidate.values.items() for each in trials):
                if not failed:
                    return candidate
                candidates.append(candidate)
        if not candidates:
            return _Candidate({})
        log_weights = np.zeros(len(candidates))
        for name, axis in axes.items():
            places = [axis.place(each.values[name]) for each in candidates]
            log_weights += _log_safety(places, _places(failed, name, axis), _places(worked, name, axis))
        return self._rng.choices(candidates, np.exp(log_weights - log_weights.max()).tolist())[0]

    def _candidate(self, front: Sequence[FrozenTrial], trials: int) -> _Candidate:
        kind = self._rng.random()
        if kind < _ANYWHERE:
            return _Candidate({})
        if kind < _ANYWHERE + _NEAR_CONFIG or not front:
            return _Candidate(self._prior, _CONFIG_DEVIATION)
        best = self._rng.choice(front).params
        moved = [name for name in best if self._rng.random() < _MOVED_KEYS] or [self._rng.choice(list(best))]
        spacing = trials ** (-1 / len(best))  # with few keys, the trials soon lie so close that only small steps gain
        return _Candidate(best, min(_BEST_DEVIATION, spacing), best.keys() - moved)


def _losses(trial: FrozenTrial, directions: Sequence[StudyDirection]) -> list[float]:
    pairs = zip(trial.values, directions, strict=True)
    return [-value if direction == StudyDirection.MAXIMIZE else value for value, direction in pairs]


def _has_failed(trial: FrozenTrial, directions: Sequence[StudyDirection]) -> bool:
    """See failed_trials.py. A trial that is still `FAIL` here has ended for a reason other than its config."""
    if trial.state == TrialState.COMPLETE:
        return math.inf in _losses(trial, directions)
    if trial.state == TrialState.PRUNED and trial.last_step is not None:
        return math.isnan(trial.intermediate_values[trial.last_step])
    return False


def _has_run(trial: FrozenTrial) -> bool:
    """A trial that was pruned without a value is one that a custom space has rejected."""
    return trial.state == TrialState.COMPLETE or (trial.state == TrialState.PRUNED and bool(trial.intermediate_values))


def _places(trials: Sequence[FrozenTrial], name: str, axis: Axis) -> list[float]:
    places = []
    for trial in trials:
        with suppress(KeyError, ValueError):
            places.append(axis.place(axis.find(trial.params[name])))
    return places


def _log_safety(places: Sequence[float], failed: Sequence[float], worked: Sequence[float]) -> Any:
    """For each of these places on one key, from the share of the trials around it that have worked.

    Keys are judged one by one, since a failure mostly comes from one or two, such as the batch size. A distance over
    all keys would hide those among the others.
    """

    def count(others: Sequence[float]) -> Any:
        return np.exp(-0.5 * (np.subtract.outer(places, others) / _FAILURE_REACH) ** 2).sum(axis=1)

    good = count(worked) + 0.5  # so that no failure rules a value out for good
    return 2 * np.log(good / (good + count(failed)))
