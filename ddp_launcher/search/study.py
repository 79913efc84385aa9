"""Optuna's study: drawing a trial, putting an earlier run's trial back, and telling the results.

We address trials by number through the storage's public methods, since Optuna gives a `Trial` only for a new draw.
"""

import warnings
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import optuna
from optuna.samplers import BaseSampler
from optuna.trial import FrozenTrial, TrialState, create_trial

from ddp_launcher.errors import LauncherError
from ddp_launcher.search import draws, untried
from ddp_launcher.search.axis import axis_of
from ddp_launcher.search.settings import SearchSettings, build_sampler, has_prior, seed_of
from ddp_launcher.search.space import SearchSpace
from ddp_launcher.search.storage import open_study
from ddp_launcher.store.record import TrialInfo

_MOST_SKIPPED = 1000  # draws in a row that `custom_search_space` may reject
_MOST_REPEATED = 10  # draws in a row that repeat a trial, before we draw among the untried configs ourselves
_EXHAUSTIVE = ("GridSampler", "BruteForceSampler")  # they repeat a draw only when they have no other left
_REPEATS = "repeats_job"  # the user attribute of such a draw


class Study:
    def __init__(
        self,
        settings: SearchSettings,
        space: SearchSpace,
        search_id: str,
        cell: Sequence[str] = (),
        own_values: Any = None,
    ) -> None:
        """`own_values` is for `sampler=prior`."""
        self._settings, self._space, self._search_id = settings, space, search_id
        self._cell = list(cell)
        self._own_values: Any = own_values if has_prior(settings) else None
        self._storage, self._study = open_study(settings, search_id, cell)
        self._id = self._storage.get_study_id_from_name(self._study.study_name)
        stored = self._study.get_trials(deepcopy=False)
        # What `storage` holds of this search: the latest Optuna trial, by the number of the trial's first job.
        self.stored = {each.user_attrs["job"]: each for each in stored if each.user_attrs.get("search") == search_id}
        self._foreign = {each.number for each in stored if each.user_attrs.get("search") != search_id}
        self.is_exhausted = self._has_drawn = False
        self._count = len(stored)  # of the trials that this run has not drawn
        self._saved_attrs: dict[str, Any] = {}  # the study's own `system_attrs`, as far as records hold them
        self._tried: dict[Hashable, FrozenTrial] = {}  # this search's trials that have jobs, by their values

    def draw(self, first_job: int) -> tuple[int, list[str], TrialInfo] | None:
        """The trial's number, its overrides, and what its records keep of it. None if the space has no new trial."""
        if not self._has_drawn:  # its seed depends on the number of earlier trials, which are all there only now
            self._has_drawn = True
            self._study.sampler = build_sampler(
                self._settings, self._count, self._cell, self._own_values, self._foreign
            )
        skipped: list[FrozenTrial] = []
        while not self.is_exhausted:
            if len(skipped) == _MOST_SKIPPED:
                raise LauncherError(f"hydra.sweeper.custom_search_space has rejected {len(skipped)} draws in a row.")
            if (sampler := self._sampler_after(skipped)) is None:
                self.is_exhausted = True
                break
            number, drawn = self._ask(sampler)
            trial = self._frozen(number)
            if drawn is None:
                skipped.append(trial)
                self.tell(number, TrialState.PRUNED)
            elif self._is_repetition(trial):
                self.is_exhausted = True
                self.tell(number, TrialState.FAIL)
            elif same := self._tried.get(untried.point(trial.params)):
                skipped.append(self._with_attrs(number, **{_REPEATS: same.user_attrs["job"]}))
                self.tell(number, TrialState.FAIL)  # which teaches the sampler nothing
            else:
                trial = self._with_attrs(number, search=self._search_id, job=first_job)
                info = self._describe(trial, skipped)
                self.note_tried(number)
                return number, drawn, info
        return None

    def note_tried(self, number: int) -> None:
        trial = self._frozen(number)
        self._tried[untried.point(trial.params)] = trial

    def note_failed_config(self, number: int) -> None:
        """The trial stays failed, and from now on the sampler takes it for one with the worst possible result."""
        self._storage.failed.add(number)

    def _sampler_after(self, skipped: list[FrozenTrial]) -> BaseSampler | None:
        """For the next draw, after these in a row have given no trial. None if no config is left."""
        if sum(_REPEATS in trial.user_attrs for trial in skipped) < _MOST_REPEATED:
            return self._study.sampler
        tried = [*self._tried.values(), *(trial for trial in skipped if trial.params)]
        seed = None if (own := seed_of(self._settings)) is None else (own + skipped[-1].number) % 2**32
        return None if untried.is_used_up(tried) else untried.UntriedSampler(tried, seed)

    def _with_attrs(self, number: int, **attrs: object) -> FrozenTrial:
        for name, value in attrs.items():
            self._storage.set_trial_user_attr(self._trial_id(number), name, value)
        return self._frozen(number)

    def _describe(self, trial: FrozenTrial, skipped: list[FrozenTrial]) -> TrialInfo:
        draw = {
            "trial": draws.describe(trial),
            "skipped": list(map(draws.describe, skipped)),
            "study": self._new_attrs(),
        }
        params = draws.plain(trial.params)
        edges = {name: axis_of(trial.distributions[name]).edge(value) for name, value in params.items()}
        return TrialInfo(
            self._search_id,
            self._space.lines,
            params,
            trial.user_attrs["job"],
            len(self._space.repeats),
            draw=draws.dumps(draw),
            cell=self._cell,
            edges={name: end for name, end in edges.items() if end},
            is_own_config=self._own_values is not None and self._is_own_config(trial),
        )

    def _is_own_config(self, trial: FrozenTrial) -> bool:
        for name, value in trial.params.items():
            try:
                if axis_of(trial.distributions[name]).find(self._own_values[name]) != value:
                    return False
            except (KeyError, ValueError):
                return False
        return bool(trial.params)

    def restore(self, info: TrialInfo, curve: Mapping[int, float]) -> int:
        """Adds an earlier run's trial as a running trial, and returns its number."""
        draw = draws.loads(info.draw) if info.draw else self._describe_values(info.params)
        if info.first_job not in self.stored:
            for skipped in draw["skipped"]:
                state = TrialState.FAIL if _REPEATS in skipped["user_attrs"] else TrialState.PRUNED
                self._add(state, **draws.trial_options(skipped))
        if not self._settings.storage:
            for name, value in draw["study"].items():
                self._storage.set_study_system_attr(self._id, name, value)
                self._saved_attrs[name] = value
        options = draws.trial_options(draw["trial"])
        options["user_attrs"] = {**options["user_attrs"], "search": self._search_id, "job": info.first_job}
        options["system_attrs"] = {**options["system_attrs"], **draws.loads(info.rungs)}
        return self._add(TrialState.RUNNING, intermediate_values=dict(curve), **options)

    def report(self, number: int, step: int, value: float) -> bool:
        """Returns whether the pruner rejects the trial now. As in Optuna, the first value for a step stands."""
        if step in self._frozen(number).intermediate_values:
            return False
        self._storage.set_trial_intermediate_value(self._trial_id(number), step, value)
        return bool(self._settings.pruner and self._settings.pruner.prune(self._study, self._frozen(number)))

    def rungs(self, number: int) -> str:
        """The values that successive halving has stored in the trial, as text for its records and for `restore`."""
        return draws.dumps({name: value for name, value in self._frozen(number).system_attrs.items() if "rung" in name})

    def tell(self, number: int, state: TrialState, values: Sequence[float] | None = None) -> None:
        try:
            self._study.tell(number, values and list(values), state)
        except RuntimeError as error:
            # An exhaustive sampler calls `study.stop()` at its last trial, which raises outside `study.optimize`.
            # The trial has been told all the same.
            if "Study.stop" not in str(error):
                raise
            self.is_exhausted = True

    def note(self, name: str, value: object) -> None:
        self._study.set_user_attr(name, value)

    def _ask(self, sampler: BaseSampler) -> tuple[int, list[str] | None]:
        """The new trial's number, and its overrides unless `custom_search_space` has rejected it."""
        trial, own_sampler, self._study.sampler = None, self._study.sampler, sampler
        try:
            with self._storage.drawing(), warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Clip non-finite values")  # GPSampler's, about the failed trials
                trial = self._study.ask()
                self._space.suggest(trial)
            return trial.number, self._space.drawn(draws.plain(trial.params))
        except Exception as error:
            if trial and isinstance(error, optuna.TrialPruned):
                return trial.number, None
            if trial:
                self.tell(trial.number, TrialState.FAIL)
            if isinstance(error, LauncherError):
                raise
            who = "sampler or custom_search_space" if self._settings.custom_search_space else "sampler"
            raise LauncherError(f"hydra.sweeper.{who} cannot draw a trial: {error!r}") from error
        finally:
            self._study.sampler = own_sampler

    def _is_repetition(self, trial: FrozenTrial) -> bool:
        is_exhaustive = type(self._study.sampler).__name__ in _EXHAUSTIVE
        others = self._study.get_trials(deepcopy=False) if is_exhaustive else []
        return any(other.params == trial.params and other.number != trial.number for other in others)

    def _new_attrs(self) -> dict[str, Any]:
        """The study's `system_attrs` that have changed since the last draw. Empty with a `storage`, which has them."""
        attrs = {} if self._settings.storage else dict(self._storage.get_study_system_attrs(self._id))
        before, self._saved_attrs = self._saved_attrs, attrs
        return {name: value for name, value in attrs.items() if before.get(name) != value}

    def _describe_values(self, params: dict[str, Any]) -> dict[str, Any]:
        """For a trial whose record has only the values. The space gives their distributions."""
        fixed: Any = optuna.trial.FixedTrial(params, self._count)
        fixed.study = self._study  # `custom_search_space` may look at it
        try:
            self._space.suggest(fixed)
            trial = create_trial(state=TrialState.RUNNING, params=params, distributions=fixed.distributions)
        except (ValueError, optuna.TrialPruned):
            raise LauncherError(
                f"The search cannot be resumed: its space no longer gives the trial {params}."
            ) from None
        return {"trial": draws.describe(trial), "skipped": [], "study": {}}

    def _add(self, state: TrialState, **options: Any) -> int:
        trial_id = self._storage.create_new_trial(self._id, create_trial(state=state, **options))
        self._count += 1
        return int(self._storage.get_trial_number_from_id(trial_id))

    def _trial_id(self, number: int) -> int:
        return int(self._storage.get_trial_id_from_study_id_trial_number(self._id, number))

    def _frozen(self, number: int) -> FrozenTrial:
        trial: FrozenTrial = self._storage.get_trial(self._trial_id(number))
        return trial
