"""The search itself. A trial is drawn at the moment that a slot is free, and told as soon as its job has ended.

The jobs' records and metrics files are enough to build the study again, so `resume` needs no database.
"""

import logging
import math
import secrets
import time
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import optuna
from hydra.types import HydraContext
from omegaconf import DictConfig, OmegaConf
from optuna.trial import TrialState

from ddp_launcher.app.sweep import Outcome, Sweep
from ddp_launcher.compat.hydra import hydra_state
from ddp_launcher.coordinator.events import MetricsLogged, SlotFree
from ddp_launcher.coordinator.job import Job
from ddp_launcher.errors import JobError, LauncherError
from ddp_launcher.search.objective import objective_values
from ddp_launcher.search.settings import SearchSettings, build_sampler, read_search_settings
from ddp_launcher.search.space import SearchSpace
from ddp_launcher.store.metrics import read_curves
from ddp_launcher.store.records import latest_search

log = logging.getLogger(__name__)

_MOST_POINTS = 50  # of a curve that no pruner needs. With a database, each takes milliseconds from the next start.


def search(sweep: Sweep, context: HydraContext, config: DictConfig, arguments: Sequence[str]) -> None:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
        Search(sweep, context, config, arguments).run()


def draw_example(context: HydraContext, config: DictConfig, arguments: Sequence[str]) -> list[str]:
    settings, space = _read(context, config, arguments)
    trial = optuna.create_study(sampler=build_sampler(settings, 0)).ask()
    space.suggest(trial)
    return space.overrides(trial.params)


def _read(context: HydraContext, config: DictConfig, arguments: Sequence[str]) -> tuple[SearchSettings, SearchSpace]:
    with hydra_state.current_job(config):
        settings = read_search_settings(config)
    lines = [*(f"{key}={text}" for key, text in settings.params.items()), *arguments]
    space = SearchSpace(lines, context.config_loader)
    if not (space.lines or settings.custom_search_space):
        raise LauncherError(
            "The search has nothing to vary. Give a range such as 'lr=interval(0.001,0.1)' on the command line, "
            "or in hydra.sweeper.params."
        )
    return settings, space


def _open_study(settings: SearchSettings, default_name: str, trials_before: int) -> optuna.Study:
    sampler = build_sampler(settings, trials_before)
    try:
        study = optuna.create_study(
            study_name=settings.study_name or default_name,
            storage=settings.storage,
            sampler=sampler,
            pruner=settings.pruner,
            directions=settings.direction,  # type: ignore[arg-type]
            load_if_exists=True,
        )
    except Exception as error:  # not with the URL itself, which may hold a password
        raise LauncherError(
            f"hydra.sweeper.storage cannot be opened: {error}. Use a database's URL, such as sqlite:///study.db."
        ) from None
    if (stored := [direction.name.lower() for direction in study.directions]) != settings.direction:
        raise LauncherError(
            f"The study {study.study_name} in hydra.sweeper.storage has the direction {','.join(stored)}. "
            "Use that hydra.sweeper.direction, or another study_name."
        )
    return study


@dataclass
class _Running:
    trial: optuna.Trial
    reported: set[int] = field(default_factory=set)  # steps; Optuna keeps the first value of each


class Search:
    def __init__(self, sweep: Sweep, context: HydraContext, config: DictConfig, arguments: Sequence[str]) -> None:
        self._sweep, self._config = sweep, config
        settings, self._space = _read(context, config, arguments)
        self._settings = settings
        self._earlier = latest_search(sweep.folder.earlier_records())
        before: dict[str, Any] = (self._earlier[0].trial or {}) if self._earlier else {}
        if before and before["space"] != self._space.lines:
            raise LauncherError(
                f"hydra.launcher.resume=true continues a search over {' '.join(before['space'])}, and this one is over "
                f"{' '.join(self._space.lines)}. Use the same space, or another hydra.sweep.dir."
            )
        self._id = before.get("search") or secrets.token_hex(4)
        self._study = _open_study(settings, f"search-{self._id}", len(self._earlier))
        self._running: dict[int, _Running] = {}  # by job
        self._drawn_ahead: list[optuna.Trial] = []
        self._latest: Job | None = None
        self._next_num = max((record.job + 1 for record in self._earlier), default=0)
        self._left = settings.n_trials - len(self._earlier)
        self._failures = 0
        self._has_asked = self._is_slot_free = self._has_warned = False
        self._deadline = time.monotonic() + (settings.timeout_s or math.inf)

    def run(self) -> None:
        OmegaConf.save(self._config, self._sweep.folder.dir / "multirun.yaml")
        total = max(self._settings.n_trials, len(self._earlier))
        try:
            with self._sweep.launching(total, at_once=self._settings.n_jobs):
                self._take_up_earlier()
                self._keep_slots_busy()
        finally:
            has_result = self._save_results()
        self._sweep.raise_fatal_failure()
        if self._has_failed_too_often:
            raise JobError(f"{self._failures} trials failed: more than hydra.sweeper.max_failure_rate allows.")
        if not has_result:
            raise JobError("No trial of the search has given a result.")

    def _keep_slots_busy(self) -> None:
        self._is_slot_free = self._latest is None
        while self._running or self._wants_more:
            if self._wants_more and len(self._running) < (self._settings.n_jobs or math.inf):
                if self._is_slot_free:
                    self._is_slot_free = False
                    self._start_new_trial()
                    continue
                if not self._has_asked and self._latest:
                    self._has_asked = True
                    self._sweep.ask_for_slot(self._latest)
            self._act_on_news()

    def _act_on_news(self) -> None:
        match self._sweep.next_news():
            case SlotFree():
                self._has_asked, self._is_slot_free = False, True
            case MetricsLogged() as asked:
                self._sweep.answer(asked, prune=self._should_prune(asked))
            case Outcome() as outcome:
                self._tell(self._running.pop(outcome.job.num), outcome)

    @property
    def _wants_more(self) -> bool:
        is_over = self._sweep.is_ending or self._has_failed_too_often or time.monotonic() > self._deadline
        return self._left > 0 and not is_over

    @property
    def _has_failed_too_often(self) -> bool:
        return self._failures > self._settings.max_failure_rate * self._settings.n_trials

    def _start_new_trial(self) -> None:
        trial = self._drawn_ahead.pop(0) if self._drawn_ahead else self._ask()
        self._left, self._next_num = self._left - 1, self._next_num + 1
        try:
            outcome = self._submit(self._compose(self._next_num - 1, trial.params))
        except LauncherError:
            self._study.tell(trial, state=TrialState.FAIL)
            raise
        self._follow(trial, self._next_num - 1, outcome)

    def _take_up_earlier(self) -> None:
        own = [trial for trial in self._study.get_trials(deepcopy=False) if trial.user_attrs.get("search") == self._id]
        for left_running in [trial for trial in own if trial.state == TrialState.RUNNING]:
            self._study.tell(left_running.number, state=TrialState.FAIL)  # Optuna cannot take a trial up again
        finished = {
            trial.user_attrs.get("job") for trial in own if trial.state in (TrialState.COMPLETE, TrialState.PRUNED)
        }
        known = {trial.user_attrs.get("job") for trial in own}
        kept = 0
        for record in sorted(self._earlier, key=lambda record: record.status not in ("done", "pruned", "failed")):
            assert record.trial
            while len(self._running) >= (self._settings.n_jobs or math.inf):
                self._act_on_news()
            if self._sweep.is_ending:
                return
            job = self._compose(record.job, record.trial["params"])
            if record.job in finished and (job.fingerprint, job.resolved) != (record.fingerprint, record.resolved):
                raise LauncherError(
                    f"The config has changed since job {record.job} ran, and hydra.sweeper.storage holds its result. "
                    "Undo the change, or search with another hydra.sweep.dir and study_name."
                )
            outcome = self._submit(job)
            kept += outcome is not None
            # `storage` may have it already.
            if not (outcome and record.job in (known if outcome.status == "failed" else finished)):
                self._follow(self._ask_for(record.trial["params"]), record.job, outcome)
        if self._earlier:
            log.info(f"Resuming: {kept} trials are finished already")

    def _ask(self) -> optuna.Trial:
        trial = self._study.ask()
        self._space.suggest(trial)
        if self._settings.custom_search_space:
            self._settings.custom_search_space(self._config, trial)
        return trial

    def _ask_for(self, params: dict[str, Any]) -> optuna.Trial:
        self._study.enqueue_trial(params)
        for _ in self._study.get_trials(deepcopy=False, states=(TrialState.WAITING,)):
            if (trial := self._ask()).params == params:
                return trial
            self._drawn_ahead.append(trial)  # the user has queued it in `storage`
        raise LauncherError(f"The search cannot be resumed: its space no longer gives the trial {params}.")

    def _compose(self, num: int, params: dict[str, Any]) -> Job:
        trial = {"search": self._id, "space": self._space.lines, "params": params}
        return replace(self._sweep.compose(self._space.overrides(params), num), trial=trial)

    def _submit(self, job: Job) -> Outcome | None:
        self._latest = job
        return self._sweep.submit(job, watched_metric=self._settings.metric[0] if self._settings.pruner else None)

    def _follow(self, trial: optuna.Trial, num: int, outcome: Outcome | None) -> None:
        trial.set_user_attr("search", self._id)
        trial.set_user_attr("job", num)
        if outcome:
            self._tell(_Running(trial), outcome)
        else:
            self._running[num] = _Running(trial)

    def _should_prune(self, asked: MetricsLogged) -> bool:
        running, step = self._running[asked.job.num], asked.metrics.step
        if step in running.reported:  # by an earlier attempt
            return False
        if not running.reported:  # it may have continued from a checkpoint
            self._report_curve(running, asked.job, before=step)
        running.reported.add(step)
        running.trial.report(asked.metrics.values[self._settings.metric[0]], step)
        return bool(running.trial.should_prune())

    def _report_curve(self, running: _Running, job: Job, before: float = math.inf) -> None:
        if len(self._settings.metric) == 1:
            curve = read_curves(job.spec.output_dir).get(self._settings.metric[0], [])
            stride = 1 if self._settings.pruner else 1 + len(curve) // _MOST_POINTS
            for step, value in curve[(len(curve) - 1) % stride :: stride]:
                if step < before and step not in running.reported:
                    running.reported.add(step)
                    running.trial.report(value, step)
                    if self._settings.pruner and before == math.inf:
                        running.trial.should_prune()  # successive halving keeps its rungs only when it is asked

    def _tell(self, running: _Running, outcome: Outcome) -> None:
        self._report_curve(running, outcome.job)
        if self._settings.pruner and outcome.status == "done" and not (running.reported or self._has_warned):
            self._has_warned = True
            log.warning(
                f"Job {outcome.job.num} never gave {self._settings.metric[0]} to ddp_launcher.log_metrics, "
                "so hydra.sweeper.pruner cannot stop such trials early."
            )
        state, values = TrialState.PRUNED if outcome.status == "pruned" else TrialState.FAIL, None
        # With on_failure=ignore, a failed job has failure_value.
        if outcome.status == "done" or (outcome.status == "failed" and outcome.value is not None):
            try:
                values = objective_values(outcome, self._settings.metric, len(self._settings.direction))
                state = TrialState.COMPLETE
            except ValueError as reason:
                log.warning(f"{outcome.job.title} counts as a failed trial: {reason}.")
        self._failures += state == TrialState.FAIL and outcome.status in ("done", "failed")
        self._study.tell(running.trial, values, state)

    def _save_results(self) -> bool:
        """In the form of Hydra's Optuna sweeper. False if there are none."""
        if not self._study.get_trials(deepcopy=False, states=(TrialState.COMPLETE,)):
            return False
        results: dict[str, Any] = {"name": "optuna"}
        if len(self._settings.direction) == 1:
            best = self._study.best_trial
            results.update(best_params=best.params, best_value=best.value)
            own = f"job {best.user_attrs['job']}" if best.user_attrs.get("search") == self._id else "an earlier study's"
            log.info(f"Best trial: {own}, with {best.value:g}: {' '.join(self._space.overrides(best.params))}")
        else:
            results["solutions"] = [{"params": best.params, "values": best.values} for best in self._study.best_trials]
        OmegaConf.save(OmegaConf.create(results), self._sweep.folder.dir / "optimization_results.yaml")
        return True
