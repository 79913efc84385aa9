"""When trials without a result stop a search early, and what the user is told."""

import logging

from ddp_launcher.errors import JobError, LauncherError
from ddp_launcher.search.settings import SearchSettings
from ddp_launcher.search.trial import Trial
from ddp_launcher.settings.search import DEFAULT_TRIALS

log = logging.getLogger(__name__)

# If this many of a run's first draws all fail and no trial has a result, the script is probably broken, so we stop.
# Trials count in the order of drawing, not of ending, since bad values fail sooner than good values finish.
_FIRST_DRAWS = 5


class Failures:
    def __init__(self, settings: SearchSettings) -> None:
        self._settings = settings
        self._count = self._ended = 0
        self._first_draws: list[Trial] = []
        self._has_result = False
        self._ambiguity = self._first_problem = ""

    @property
    def stop_the_search(self) -> bool:
        return self.is_ambiguous or self._are_too_many or self._is_hopeless

    @property
    def is_ambiguous(self) -> bool:
        return bool(self._ambiguity)

    def note_draw(self, trial: Trial) -> None:
        if len(self._first_draws) < _FIRST_DRAWS:
            self._first_draws.append(trial)

    def note_end(self, trial: Trial, *, has_result: bool) -> None:
        self._count, self._ended = self._count + bool(trial.problem), self._ended + 1
        self._first_problem = self._first_problem or trial.why_it_cannot_win
        self._has_result |= has_result

    def note_ambiguity(self, problem: str) -> None:
        if not self._ambiguity:
            self._ambiguity = problem
            log.error(f"No further trial starts, since the objective is ambiguous. {problem}.")

    def raise_if_stopped(self) -> None:
        if self._ambiguity:
            raise LauncherError(
                f"{self._ambiguity}. Say which value ranks a trial: hydra.sweeper.objective=returned, last or best. "
                "Add that to `hydra-ddp resume DIR`, and the search keeps its trials."
            )
        if self._are_too_many:
            raise JobError(f"{self._count} trials failed: more than hydra.sweeper.max_failure_rate allows.")

    def explain_no_result(self) -> JobError:
        early = f" It stopped early, since its first {_FIRST_DRAWS} trials gave none." * self._is_hopeless
        cause = f" {self._first_problem}. After a fix, `hydra-ddp resume DIR` tries the failed trials again."
        return JobError(f"No trial of the search has given a result.{early}{cause if self._first_problem else ''}")

    @property
    def _are_too_many(self) -> bool:
        trials = self._settings.n_trials or max(DEFAULT_TRIALS, self._ended)
        return self._count > self._settings.max_failure_rate * trials

    @property
    def _is_hopeless(self) -> bool:
        failed = sum(bool(trial.why_it_cannot_win) for trial in self._first_draws)
        return not self._has_result and failed == _FIRST_DRAWS
