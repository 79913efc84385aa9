"""Telling a draw that repeats an earlier trial, and drawing a config that no trial has had.

A custom space may ask for other keys after each value, so the space is a tree, which only the draws reveal.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from optuna import Study
from optuna.distributions import BaseDistribution
from optuna.samplers import RandomSampler
from optuna.trial import FrozenTrial

from ddp_launcher.search.axis import axis_of
from ddp_launcher.search.draws import plain


def point(params: Mapping[str, Any]) -> frozenset[tuple[str, str]]:
    """Equal for equal configs."""
    return frozenset((name, _text(value)) for name, value in params.items())


def is_used_up(tried: Sequence[FrozenTrial], decided: Collection[str] = ()) -> bool:
    """Whether no config is left that has the values which all these trials share for the `decided` keys."""
    if not tried:
        return False
    if (name := next((name for name in tried[0].params if name not in decided), None)) is None:
        return True
    branches = _branches(tried, name)
    has_every_value = len(branches) >= axis_of(tried[0].distributions[name]).size
    return has_every_value and all(is_used_up(branch, [*decided, name]) for branch in branches.values())


class UntriedSampler(RandomSampler):
    """Draws at random, among the values under which some config is left."""

    def __init__(self, tried: Sequence[FrozenTrial], seed: int | None) -> None:
        super().__init__(seed)
        self._tried = tried

    def sample_independent(
        self, study: Study, trial: FrozenTrial, param_name: str, param_distribution: BaseDistribution
    ) -> Any:
        so_far = point(trial.params)
        alike = [each for each in self._tried if so_far <= point(each.params)]
        branches, decided = _branches(alike, param_name), [*trial.params, param_name]
        full = {text for text, branch in branches.items() if is_used_up(branch, decided)}
        has_room = len(full) < axis_of(param_distribution).size
        while True:
            value = super().sample_independent(study, trial, param_name, param_distribution)
            if _text(value) not in full or not has_room:
                return value


def _branches(trials: Sequence[FrozenTrial], name: str) -> dict[str, list[FrozenTrial]]:
    """By their value for this key."""
    branches = defaultdict(list)
    for trial in trials:
        if name in trial.params:
            branches[_text(trial.params[name])].append(trial)
    return branches


def _text(value: Any) -> str:
    """Samplers reach a step such as 0.3 with different rounding errors."""
    return f"{value:.12g}" if isinstance(value := plain(value), float) else repr(value)
