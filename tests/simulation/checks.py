"""What must hold in one run of a sweep. It sees the coordinator's inputs and events, and what the ranks really did."""

import math
from collections import Counter, defaultdict

from ddp_launcher.coordinator import events, inputs
from ddp_launcher.lifecycle import JobStatus, StopReason
from simulation.rank import FAULTS, Truth

CAUSES_OF_FAILURE = {*FAULTS, "worker failed", "lost report"}


class Checks:
    def __init__(self, launcher):
        self.launcher, self.world, self.sweep = launcher, launcher.world, launcher.sweep
        self.settings, self._n_jobs = launcher.settings, launcher.settings.n_jobs
        self._open, self._ended, self._running = {}, set(), set()  # `_open` has each job's status at its submission
        self._starts, self._retries = defaultdict(list), defaultdict(list)
        self._end_answers, self._stacks_owed = defaultdict(list), Counter()
        self._cancelled, self._timed_out, self._pruned_attempts = set(), set(), set()
        self._has_set_aside = False
        self._may_start, self._awaits_slot, self._last_start = True, False, -math.inf

    def on_input(self, message):
        match message:
            case inputs.Submit(job, last_status):
                self._open[job.num] = last_status
            case inputs.RequestSlot():
                self._awaits_slot = True
            case inputs.PrunerAnswer(attempt_id, prune=True):
                self._pruned_attempts.add(attempt_id)
            case inputs.CancelJob(num):
                self._cancelled.add(num)
            case inputs.Resize(n_jobs):
                self._n_jobs = n_jobs
            case inputs.TakeStacks(num):
                self._stacks_owed[num] += 1
            case inputs.Halt():
                self._may_start = False
            case inputs.StopSweep(stop):
                self._may_start = False
                if stop.reason is StopReason.CANCEL:
                    self._cancelled.update(self._open)

    def on_event(self, event):  # one short case for each event
        if isinstance(event, events.JobEvent):
            assert event.job.num not in self._ended, "a job ends twice, or has an event after its end"
        match event:
            case events.SlotFree():
                assert self._awaits_slot, "a slot is offered that nobody asked for"
                self._awaits_slot = False
                self.world.seen.add("slot offered")
            case events.Resized(n_jobs, running):
                assert running == len(self._running), "a resize miscounts the running jobs"
                if running > (n_jobs or math.inf):
                    self.world.seen.add("resized below the running jobs")
            case events.StacksTaken(num):
                self._stacks_owed[num] -= 1
                assert self._stacks_owed[num] >= 0, "stacks come that nobody asked for"
            case events.Notice(text) if text.startswith("Setting aside"):
                self._has_set_aside = True
                self.world.seen.add("set aside")
            case events.JobHeld(job):
                self._running.discard(job.num)
                self.world.seen.add("held")
            case events.JobQueued(job, failure) if failure:
                self._running.discard(job.num)
                self._on_retry(job, failure)
            case events.FailureFound(job, report):
                self._on_failure_found(job, report)
            case events.JobStarting(job, attempt_id):
                self._on_starting(job, attempt_id)
            case events.JobEnded(job):
                self._running.discard(job.num)
                self._ended.add(job.num)
                self._on_ended(event, status_before=self._open.pop(job.num))

    def at_end(self):
        if not self.launcher.is_killed:
            assert self.launcher.has_ended and not self._open, "the sweep does not end"
            assert not +self._stacks_owed, "a request for stacks gets no answer"
        assert not any(node.workers for node in self.launcher.nodes), "an attempt outlives its sweep"

    # Starts.

    def on_planned(self, config, planned):
        for record in self.sweep.disk.values():
            is_same_folder, is_same_config = record.folder == planned.record.folder, record.fingerprint == config.name
            assert is_same_folder == is_same_config, "a config loses its folder, or gets another's"
        if config.name in self.sweep.finished:
            self.world.seen.add("kept by a resume")
        else:
            assert not planned.is_kept, "a resume skips an unfinished job"
            if planned.record.attempts:
                self.world.seen.add("continued by a resume")

    def _on_starting(self, job, attempt_id):
        assert job.fingerprint not in self.sweep.finished, "a finished job runs again"
        assert self._may_start and job.num not in self._cancelled, "a job starts after a stop"
        assert self.world.now - self._last_start >= self.settings.stagger_s, "stagger_s is not kept"
        self._last_start = self.world.now
        self._starts[job.num].append((attempt_id, self.world.now))
        self._running.add(job.num)
        assert len(self._running) <= (self._n_jobs or math.inf), "more than n_jobs run"

    def on_ranks_start(self, worker):
        others = [other for other in worker.node.machine.workers if other.stopping]
        for device in worker.devices:
            users = [other for other in others if device in other.devices]
            is_shared_rightly = all(user.launcher is worker.launcher for user in users)
            assert is_shared_rightly and len(users) < self.settings.jobs_per_device, "a device has two owners"
            if users:
                self.world.seen.add("device shared")
        own_ranks = sum(len(other.ranks) for other in others if other.node is worker.node)
        if own_ranks and not self.sweep.has_engine:
            assert own_ranks + len(worker.share.ranks) <= worker.node.info.most_ranks, "a node's limit is not kept"
        for other in self.sweep.workers[worker.job.fingerprint]:
            is_alive = other.stopping and other.stopping.running and not other.is_over
            assert other.truth is worker.truth or not is_alive, "two attempts of a job run at once"

    def _on_retry(self, job, failure):
        self._retries[job.num].append(failure)
        restarts = Counter(failure.node_lost for failure in self._retries[job.num])[False]
        assert restarts <= job.spec.max_restarts or self._has_set_aside, "more than max_restarts"
        self.world.seen.add("retried after a node's loss" if failure.node_lost else "restarted")

    # Ends.

    def _on_failure_found(self, job, report):
        assert job.fails_on_stall or "stall_s" not in report, "a stalled job is ended, though nobody asked"
        for setting, limit_s in (("timeout_s", job.timeout_s), ("stall_s", job.stall_s)):
            if setting in report:
                assert self.world.now - self._starts[job.num][-1][1] >= limit_s, f"a job is ended before {setting}"
                self._timed_out.add(job.num)

    def on_callbacks(self, job, end_answer):
        self._end_answers[job.num].append(end_answer.failure is None)

    def _on_ended(self, ended, status_before):
        num, status, failure = ended.job.num, ended.status, ended.failure
        starts = self._starts[num]
        attempt_id = starts[-1][0] if starts else None
        truth = self.launcher.truths.get(attempt_id, Truth(1))
        self.world.seen.add(f"{status}" if starts else f"{status} without a start")
        assert ended.starts == len(starts) and (ended.result is not None) == (status is JobStatus.DONE)
        if num in self._cancelled:
            assert status in (JobStatus.CANCELLED, JobStatus.DONE, JobStatus.PRUNED), "a cancel is lost"
        if truth.is_complete and not (truth.facts or self._has_lost_a_node or num in self._timed_out):
            assert status in (JobStatus.DONE, JobStatus.PRUNED), "a job that has finished is not done"
        match status:
            case JobStatus.DONE:
                assert truth.is_complete, "a job is done, though a rank did not run to its own end"
                assert (ended.result.value.text, failure) == (ended.job.fingerprint, None)
            case JobStatus.PRUNED:
                by_pruner = attempt_id in self._pruned_attempts
                assert by_pruner or "raises TrialPruned" in truth.facts, "a job is pruned, though nobody asked"
                self.world.seen.add("pruned by the pruner" if by_pruner else "pruned by its code")
            case JobStatus.CANCELLED:
                assert num in self._cancelled, "a job is cancelled, though nobody asked"
            case _ if failure:
                self._check_failure(ended, truth)
            case _:
                assert not self._may_start or self.settings.on_failure == "stop", "a job is left without a reason"
                assert status is (JobStatus.INTERRUPTED if starts else status_before), "an unfinished job's status"
        if failure and self.settings.on_failure == "stop":
            self._may_start = False
        self._check_callbacks(ended, truth)

    @property
    def _has_lost_a_node(self):
        has_lost_report = any("lost report" in truth.facts for truth in self.launcher.truths.values())
        return has_lost_report or any(node.is_lost for node in self.launcher.nodes)

    def _check_failure(self, ended, truth):
        failure = ended.failure
        if "timeout_s" in failure.summary:
            self.world.seen.add("timed out")
        elif "stall_s" in failure.summary:
            assert truth.facts & {"hangs", "deadlocks"} or self._has_lost_a_node, "a job that goes on is called stalled"
            self.world.seen.add("ended for a stall")
        elif failure.summary.startswith("deadlock"):
            assert "deadlocks" in truth.facts, "a job that could go on is ended"
            self.world.seen.add("deadlock proven")
        elif "does not fit" in failure.summary:
            self.world.seen.add("stranded")
        elif failure.node_lost:
            assert self._has_lost_a_node, "a node is blamed that is still there"
        elif ended.status is JobStatus.INTERRUPTED:
            assert truth.facts & {"signalled", "lost report"}, "a job is blamed for a signal to its node"
            self.world.seen.add("interrupted by a signal to a rank")
        elif not ("port" in failure.summary or "memory" in failure.summary):
            assert truth.facts & CAUSES_OF_FAILURE, "a job fails, though it was only stopped"

    def _check_callbacks(self, ended, truth):
        """Hydra's `on_job_end` is called once, with the job's real ending, unless that changes after the call."""
        end_answers = self._end_answers[ended.job.num]
        if self._has_lost_a_node:  # what a rank 0 did there is beyond the coordinator's knowledge
            return
        assert len(end_answers) == ended.callbacks_ran, "on_job_end is called twice, or never"
        is_changed_later = truth.facts & {"dies after its task", "worker failed"} or self._retries[ended.job.num]
        if end_answers and not (is_changed_later or ended.job.num in self._timed_out):
            assert end_answers == [ended.status in (JobStatus.DONE, JobStatus.PRUNED)], (
                "on_job_end hears another ending"
            )
