"""Optuna's study: drawing a trial, putting an earlier run's trial back, and telling the results.

We address trials by number through the storage's public methods, since Optuna gives a `Trial` only for a new draw.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import optuna
from optuna.trial import FrozenTrial, TrialState, create_trial

from ddp_launcher.errors import LauncherError
from ddp_launcher.search import draws
from ddp_launcher.search.settings import SearchSettings, build_sampler
from ddp_launcher.search.space import SearchSpace
from ddp_launcher.search.storage import open_study
from ddp_launcher.store.record import TrialInfo

_MOST_SKIPPED = 1000  # draws in a row that `custom_search_space` may reject
_EXHAUSTIVE = ("GridSampler", "BruteForceSampler")  # they repeat a draw only when they have no other left


class Study:
    def __init__(self, settings: SearchSettings, space: SearchSpace, search_id: str) -> None:
        self._settings, self._space, self._search_id = settings, space, search_id
        self._storage, self._study = open_study(settings, search_id)
        self._id = self._storage.get_study_id_from_name(self._study.study_name)
        stored = self._study.get_trials(deepcopy=False)
        # What `storage` holds of this search: the latest Optuna trial, by the number of the trial's first job.
        self.stored = {each.user_attrs["job"]: each for each in stored if each.user_attrs.get("search") == search_id}
        self.is_exhausted = self._has_drawn = False
        self._count = len(stored)  # of the trials that this run has not drawn
        self._saved_attrs: dict[str, Any] = {}  # the study's own `system_attrs`, as far as records hold them

    def draw(self, first_job: int) -> tuple[int, list[str], TrialInfo] | None:
        """The trial's number, its overrides, and what its records keep of it. None if the sampler has no new trial."""
        if not self._has_drawn:  # its seed depends on the number of earlier trials, which are all there only now
            self._has_drawn, self._study.sampler = True, build_sampler(self._settings, self._count)
        skipped: list[dict[str, Any]] = []
        while not self.is_exhausted:
            if len(skipped) == _MOST_SKIPPED:
                raise LauncherError(f"hydra.sweeper.custom_search_space has rejected {len(skipped)} draws in a row.")
            number, drawn = self._ask()
            trial = self._frozen(number)
            if drawn is None:
                skipped.append(draws.describe(trial))
                self.tell(number, TrialState.PRUNED)
            elif self._is_repetition(trial):
                self.is_exhausted = True
                self.tell(number, TrialState.FAIL)
            else:
                for name, value in {"search": self._search_id, "job": first_job}.items():
                    self._storage.set_trial_user_attr(self._trial_id(number), name, value)
                draw = {"trial": draws.describe(self._frozen(number)), "skipped": skipped, "study": self._new_attrs()}
                params, repeats = draws.plain(trial.params), len(self._space.repeats)
                info = TrialInfo(self._search_id, self._space.lines, params, first_job, repeats, draw=draws.dumps(draw))
                return number, drawn, info
        return None

    def restore(self, info: TrialInfo, curve: Mapping[int, float]) -> int:
        """Adds an earlier run's trial as a running trial, and returns its number."""
        draw = draws.loads(info.draw) if info.draw else self._describe_values(info.params)
        if info.first_job not in self.stored:
            for skipped in draw["skipped"]:
                self._add(TrialState.PRUNED, **draws.trial_options(skipped))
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

    def _ask(self) -> tuple[int, list[str] | None]:
        """The new trial's number, and its overrides unless `custom_search_space` has rejected it."""
        trial = None
        try:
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
        return self._storage.get_trial(self._trial_id(number))
