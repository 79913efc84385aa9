"""One trial: its jobs, one for each repeat, their mean curve, and what their outcomes add up to."""

import math
from dataclasses import dataclass, field

from optuna.trial import TrialState

from ddp_launcher.history.plan import Planned
from ddp_launcher.lifecycle import JobStatus
from ddp_launcher.results.objective import mean_of
from ddp_launcher.store.record import TrialInfo


@dataclass(frozen=True)
class JobResult:
    status: JobStatus
    values: tuple[float, ...] | None = None  # its objective, or `failure_value`
    problem: str = ""  # why it has neither, if it is done or has failed
    ignored_failure: str = ""  # why it has `failure_value`
    lost_node: bool = False


@dataclass(eq=False)
class Trial:
    jobs: range  # their numbers
    drawn: list[str]  # the overrides for the drawn values
    info: TrialInfo
    number: int | None = None  # in the study; None if the study has this trial's result already
    results: dict[int, JobResult] = field(default_factory=dict)  # by job number
    planned: dict[int, Planned] = field(default_factory=dict)  # jobs of an earlier run that wait to run again
    unreported: dict[int, float] = field(default_factory=dict)  # by step, the mean at steps that all jobs have logged
    is_rejected: bool = False  # by the pruner
    spared: set[int] = field(default_factory=set)  # jobs not stopped after the rejection, as they seemed nearly done
    _curves: dict[int, dict[int, float]] = field(default_factory=dict)  # by job number and step
    _attempts: dict[int, int | None] = field(default_factory=dict)  # by job number, the attempt of its latest point

    @property
    def has_ended(self) -> bool:
        return len(self.results) == len(self.jobs)

    @property
    def problem(self) -> str:
        """One failed repeat fails the trial: a mean of the others would favour configs that crash on hard seeds."""
        return next((result.problem for result in self.results.values() if result.problem), "")

    @property
    def why_it_cannot_win(self) -> str:
        """Its problem, or a failure that the sampler sees as `failure_value`."""
        return self.problem or next(
            (each.ignored_failure for each in self.results.values() if each.ignored_failure), ""
        )

    @property
    def has_failed_config(self) -> bool:
        """Whether it has no result for a reason that its config may be the cause of, unlike a lost node or a cancel."""
        return any(result.problem and not result.lost_node for result in self.results.values())

    def add_point(self, job: int, attempt: int | None, step: int, value: float) -> None:
        """`attempt` is None for a point that an earlier run has saved."""
        if self._attempts.setdefault(job, attempt) != attempt:  # a new attempt replaces the curve from this step on
            self._attempts[job] = attempt
            self._curves[job] = {earlier: point for earlier, point in self._curves[job].items() if earlier < step}
            self.unreported = {earlier: point for earlier, point in self.unreported.items() if earlier < step}
        curve = self._curves.setdefault(job, {})
        if step not in curve:
            curve[step] = value
            values = [each[step] for each in self._curves.values() if step in each]
            if len(values) == len(self.jobs):
                self.unreported[step] = sum(sorted(values)) / len(values)

    def mean_curve(self) -> dict[int, float]:
        """By step, at the steps that all jobs have logged."""
        curves = [self._curves.get(job, {}) for job in self.jobs]
        steps = (step for step in curves[0] if all(step in curve for curve in curves))
        return {step: sum(curve[step] for curve in curves) / len(curves) for step in steps}

    def last_step(self, job: int) -> int | None:
        return max(self._curves.get(job, ()), default=None)

    def take_unreported(self, most: int | None = None) -> dict[int, float]:
        """Removes and returns the unreported points, evenly thinned out to about `most`. The last point is kept."""
        points, self.unreported = list(self.unreported.items()), {}
        stride = 1 + len(points) // most if most else 1
        return dict(points[(len(points) - 1) % stride :: stride])

    def ending(self) -> tuple[TrialState, tuple[float, ...] | None]:
        """What the study is told, once the trial has ended."""
        statuses = {result.status for result in self.results.values()}
        if self.problem or statuses - {JobStatus.DONE, JobStatus.PRUNED, JobStatus.FAILED}:
            return TrialState.FAIL, None
        if JobStatus.PRUNED in statuses:
            return TrialState.PRUNED, None
        mean = mean_of([result.values for result in self.results.values() if result.values])
        return (TrialState.COMPLETE, mean) if not any(map(math.isnan, mean)) else (TrialState.FAIL, None)
