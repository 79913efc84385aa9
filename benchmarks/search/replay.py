"""One search through our own study, pruning and budget, with four workers on a simulated clock."""

import dataclasses
import heapq
import math

from omegaconf import OmegaConf
from optuna.trial import TrialState

from ddp_launcher.search.budget import Budget
from ddp_launcher.search.pruning import Pruning
from ddp_launcher.search.settings import read_search_settings
from ddp_launcher.search.space import SearchSpace
from ddp_launcher.search.study import Study
from ddp_launcher.search.trial import Trial
from ddp_launcher.store.record import JobRecord
from hydra_plugins.hydra_ddp_launcher.config import DDPOptunaSweeperConf

WORKERS = 4


class Replay:
    def __init__(self, task, seed, config="good", enqueue=False, **sweeper):
        """`sweeper` has settings of `hydra.sweeper`. With `enqueue`, any sampler gets the config as its first trial."""
        values = {**dataclasses.asdict(DDPOptunaSweeperConf()), "metric": "score", "direction": "maximize", **sweeper}
        del values["defaults"]
        hydra = {"sweeper": {**values, "seed": seed}, "overrides": {"hydra": []}}
        self._settings = settings = read_search_settings(OmegaConf.create({"hydra": hydra}))
        self._study = Study(settings, SearchSpace(task.space), "replay", own_values=task.config(config, seed))
        if enqueue:
            self._study._study.enqueue_trial(task.config(config, seed))
        self._task, self._pruning, self._budget = task, Pruning(self._study), Budget(settings, 0, [])
        self._now, self._used = 0, []
        self._events = []  # a heap of the time, the job, the trial, and the index of the step that it then logs
        self._running = {}  # by trial, its training and its one attempt
        self._results = {}

    def run(self):
        """For each trial in the order of the draws: its cost, and its score, NaN if pruned or -inf if failed."""
        while True:
            while len(self._running) < WORKERS and self._budget.draws_left(self._running):
                self._start()
            if not self._running:
                return [self._results[job] for job in sorted(self._results)]
            self._now, job, trial, index = heapq.heappop(self._events)
            for _, attempt in self._running.values():
                attempt["seconds"] = self._now - attempt["started_at"]
            self._log(job, trial, index)

    def _start(self):
        job = self._budget.drawn
        number, drawn, info = self._study.draw(job)
        trial, attempt = Trial(range(job, job + 1), drawn, info, number), {"started_at": self._now, "seconds": 0}
        self._budget.drawn += 1
        self._budget.note_job(JobRecord(str(job), job, drawn, "", "", trial=info, attempt_log=[attempt]))
        self._running[trial] = (training := self._task.train(info.params, self._used)), attempt
        self._schedule(job, trial, 0 if self._settings.pruner else len(training.steps) + training.fails - 1)

    def _schedule(self, job, trial, index):
        training, attempt = self._running[trial]
        share = (index + 1) / (len(training.steps) + training.fails)
        heapq.heappush(self._events, (attempt["started_at"] + share * training.cost, job, trial, index))

    def _log(self, job, trial, index):
        training, _ = self._running[trial]
        if index == len(training.steps):
            self._end(job, trial, TrialState.FAIL, -math.inf)
            self._study.note_failed_config(trial.number)
            return
        step = training.steps[index]
        trial.add_point(job, 0, step, score := training.score_at(step))
        if self._pruning.must_stop(trial, job, step):
            self._end(job, trial, TrialState.PRUNED, math.nan)
        elif step == training.steps[-1] and not training.fails:
            self._pruning.last_steps.add(step)
            self._end(job, trial, TrialState.COMPLETE, score)
        else:
            self._schedule(job, trial, index + 1)

    def _end(self, job, trial, state, score):
        self._study.tell(trial.number, state, [score] if state == TrialState.COMPLETE else None)
        self._budget.note_end(trial)
        self._results[job] = self._running.pop(trial)[1]["seconds"], score
