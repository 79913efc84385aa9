"""Deciding in the leader whether a job stops at the value it has just logged. rank/metrics/pruning.py stops it."""

from ddp_launcher.search.study import Study
from ddp_launcher.search.trial import Trial


class Pruning:
    def __init__(self, study: Study) -> None:
        self._study = study
        self.last_steps: set[int] = set()  # the last logged step of each job that ran to its end

    def must_stop(self, trial: Trial, job: int, step: int) -> bool:
        """The pruner judges the mean of a trial's repeats, at each step that all of them have logged.

        No repeat waits for another, which may still be in the queue. Once the trial is rejected, each repeat stops
        at the next value that it logs.
        """
        if trial.number is not None:
            # A job that continues from a checkpoint also has unreported points from before it. Successive halving
            # needs those, but only the pruner's answer for the current step counts.
            for each, value in trial.take_unreported().items():
                trial.is_rejected |= self._study.report(trial.number, each, value) and each == step
        # The user's own config is what tuning has to beat, so its result must be a whole one.
        if not trial.is_rejected or trial.info.is_own_config:
            return False
        # Stopping at the last step would save nothing, and skip the task's final save. Jobs may differ in length,
        # so a job is spared once at any step where another job has ended, and always at the highest such step.
        if step in self.last_steps and (job not in trial.spared or step == max(self.last_steps)):
            trial.spared.add(job)
            return False
        return True
