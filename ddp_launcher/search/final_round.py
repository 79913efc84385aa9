"""After the search, its best configs run again on fresh seeds.

The best of many noisy trials owes part of its score to luck. New runs, which played no part in choosing it, give an
unbiased score.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from hydra.core.override_parser.types import Override

from ddp_launcher.errors import LauncherError
from ddp_launcher.history.earlier import EarlierRuns
from ddp_launcher.history.replacing import is_rerun
from ddp_launcher.lifecycle import JobStatus
from ddp_launcher.results.objective import Candidate, Winner
from ddp_launcher.search.earlier import EarlierSearch, JobNumbers
from ddp_launcher.search.overrides import each_value, grid, merged
from ddp_launcher.search.settings import SearchSettings
from ddp_launcher.search.space import SearchSpace
from ddp_launcher.search.trial import Trial
from ddp_launcher.settings.keys import key_of
from ddp_launcher.store.record import JobRecord, TrialInfo


class FinalRound:
    def __init__(self, settings: SearchSettings, space: SearchSpace, default_of: Callable[[str], object]) -> None:
        """`default_of` gives the value that a key has in the config without any override."""
        self._settings, self._space = settings, space
        self.runs: list[list[str]] = []  # the overrides that tell a finalist's jobs apart
        self._overridden: dict[str, Override] = {}  # by key
        if not settings.finalists:
            return
        if len(settings.direction) > 1:
            raise LauncherError("hydra.sweeper.finalists needs one objective, since several have no best few.")
        if not settings.final_params:
            raise LauncherError(
                f"hydra.sweeper.finalists={settings.finalists} needs fresh seeds in final_params, "
                "such as '+hydra.sweeper.final_params={seed:\"range(100,105)\"}'."
            )
        # If the search has `+seed`, the final round needs the `+` too.
        typed = (line.partition("=") for line in settings.final_params)
        parsed = space.parse([f"{space.keys.get(key, key)}={text}" for key, _, text in typed])
        self._overridden = {key_of(str(each.input_line)): each for each in parsed}
        axes = {key: each_value(each, "hydra.sweeper.final_params") for key, each in self._overridden.items()}
        if all(len(lines) == 1 for lines in axes.values()):
            self._refuse_list_of_seeds(default_of)
        axes = {**space.repeated, **axes}
        # The other keys, such as `epochs=100`, change the training and leave its luck as it was.
        seeds = {key: lines for key, lines in axes.items() if len(lines) > 1 or key in space.repeated or "seed" in key}
        self._refuse_used_seeds(seeds or axes, default_of)
        self.runs = grid(axes.values())

    def overrides(self, drawn: Sequence[str], run: int = 0) -> list[str]:
        return merged(self._space.overrides(drawn), self.runs[run] if self.runs else ())

    def choose(self, winner: Winner, trials: Mapping[int, Trial]) -> list[Trial]:
        """The best finished trial, and then the most promising of all others. The user's own config joins them."""
        if not winner.best:
            return []
        sign = -1 if self._settings.direction == ["maximize"] else 1
        lowest: dict[int, float] = {}  # by step, the lowest loss that a finished trial had there
        for finished in (each for each in winner.ranked if not each.is_pruned):
            for step, value in trials[finished.jobs[0]].mean_curve().items():
                lowest[step] = min(lowest.get(step, math.inf), sign * value)

        def expected_loss(candidate: Candidate) -> float:
            """For a pruned trial: the best loss plus its gap to the finished trials at its last step, if lower."""
            curve = trials[candidate.jobs[0]].mean_curve() if candidate.is_pruned else {}
            if (step := max(curve, default=-1)) not in lowest:
                return candidate.loss[0]
            return min(candidate.loss[0], winner.best[0].loss[0] + sign * curve[step] - lowest[step])

        finalists: dict[tuple[str, ...], Trial] = {}
        for candidate in [*winner.best, *sorted(winner.ranked, key=expected_loss)]:
            trial = trials[candidate.jobs[0]]
            if len(finalists) < self._settings.finalists or trial.info.is_own_config:
                finalists.setdefault(tuple(self.overrides(trial.drawn)), trial)  # `final_params` may level two
        return list(finalists.values())

    def jobs(
        self, finalists: list[Trial], earlier: EarlierSearch, numbers: JobNumbers, superseded: str
    ) -> Iterator[tuple[list[str], int, TrialInfo]]:
        """Each job's overrides, number and info. After a resume, a finalist keeps its job numbers.

        `superseded` is for `TrialInfo.superseded_trials`.
        """
        infos = (record.trial for record in earlier.final_runs if record.trial)
        firsts = {info.finalist: info.first_job for info in infos if info.final_runs == self.runs}
        for trial in finalists:
            first = firsts[trial.jobs[0]] if trial.jobs[0] in firsts else numbers.take(len(self.runs))[0]
            info = TrialInfo(
                trial.info.search,
                trial.info.space,
                self._params(trial),
                first,
                len(self.runs),
                cell=trial.info.cell,
                edges={name: end for name, end in trial.info.edges.items() if key_of(name) not in self._overridden},
                is_own_config=trial.info.is_own_config,
                finalist=trial.jobs[0],
                final_runs=self.runs,
                finalists=[each.jobs[0] for each in finalists],
                superseded_trials=superseded,
            )
            for run in range(len(self.runs)):
                yield self.overrides(trial.drawn, run), first + run, info

    def _params(self, trial: Trial) -> dict[str, Any]:
        """The drawn values as the final round runs them. `final_params` may fix one of them, or vary it."""
        params = dict(trial.info.params)
        for name in list(params):
            if (override := self._overridden.get(key_of(name))) and override.is_sweep_override():
                del params[name]
            elif override:
                params[name] = override.value()
        return params

    def _refuse_list_of_seeds(self, default_of: Callable[[str], object]) -> None:
        for key, override in self._overridden.items():
            if isinstance(values := override.value(), list) and not isinstance(default_of(key), Sequence):
                raise LauncherError(
                    f"hydra.sweeper.final_params would give one run the whole list {values} as its {key}. "
                    f"For a run with each value, write {key}: '{','.join(map(str, values))}'."
                )

    def _refuse_used_seeds(self, varied: Mapping[str, list[str]], default_of: Callable[[str], object]) -> None:
        def used_before(key: str) -> list[str]:
            final = self._space.parse(varied[key])
            return [str(each.input_line) for each in final if self._space.may_have(key, each.value(), default_of(key))]

        if used := grid(map(used_before, varied)):
            raise LauncherError(
                f"The final round has {' '.join(used[0])}, which the search's own trials use. A finalist's luck with "
                "it would count again. Give hydra.sweeper.final_params fresh seeds, such as range(100,105)."
            )


def runs_to_repeat(runs: EarlierRuns, earlier: EarlierSearch) -> set[int]:
    """The numbers of the final runs that have ended, and must run again all the same."""
    failed = (record for record in earlier.final_runs if record.status is JobStatus.FAILED and not runs.is_requeued)
    return {record.job for record in (*failed, *runs_before_their_trial(earlier))}


def runs_before_their_trial(earlier: EarlierSearch) -> list[JobRecord]:
    """The finished final runs whose trial a rerun has since replaced. What was wrong with it is wrong with them."""
    replaced_at: dict[int | None, float] = defaultdict(float)  # by the trial's first job
    for record in filter(is_rerun, earlier.records):
        replaced_at[record.first_job] = max(replaced_at[record.first_job], record.started_at or 0)
    finished = ((record, record.trial) for record in earlier.final_runs if record.trial and record.has_result)
    return [record for record, info in finished if (record.started_at or 0) < replaced_at[info.finalist]]
