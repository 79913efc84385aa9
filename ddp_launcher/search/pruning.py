"""Whether a job stops at the value that it has just logged."""

from ddp_launcher.search.study import Study
from ddp_launcher.search.trial import Trial


class Pruning:
    def __init__(self, study: Study) -> None:
        self._study = study
        self.last_steps: set[int] = set()  # of the jobs that ran to their end

    def must_stop(self, trial: Trial, job: int, step: int) -> bool:
        """The pruner judges the mean of a trial's repeats, at each step that all of them have logged.

        No repeat waits for another, which may still be in the queue. Once the trial is rejected, each repeat stops
        at the next value that it logs.
        """
        if trial.number is not None:
            # Earlier points are those before the checkpoint that a job continues from. Successive halving needs them.
            for each, value in trial.take_unreported().items():
                trial.is_rejected |= self._study.report(trial.number, each, value) and each == step
        if not trial.is_rejected:
            return False
        # Stopping at the last step would save nothing, and skip the task's final save. Where jobs differ in length,
        # a job gets the benefit of the doubt once.
        if step in self.last_steps and (job not in trial.spared or step == max(self.last_steps)):
            trial.spared.add(job)
            return False
        return True
