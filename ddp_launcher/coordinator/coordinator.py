"""Deciding which job starts where and when, and what follows a failure. attempt.py follows each running job.

The coordinator has no thread, process or clock of its own. `handle` takes one input, and answers by sending commands
to nodes and by publishing events. `sweep/loop.py` drives it in a real sweep, and a simulation drives it in the tests.
"""

import itertools
import sched
import sys
from collections import deque
from collections.abc import Callable
from dataclasses import replace

from ddp_launcher.coordinator import effects, events, health, inputs
from ddp_launcher.coordinator import failure as failures
from ddp_launcher.coordinator.attempt import Attempt, AttemptInput, Layout, NodeReport
from ddp_launcher.coordinator.failure import Failure
from ddp_launcher.coordinator.grants import GrantPlacer
from ddp_launcher.coordinator.job import JobState
from ddp_launcher.coordinator.placement import LOOK_AHEAD, Placer
from ddp_launcher.coordinator.shared_files import SharedFiles, Suspicion
from ddp_launcher.lifecycle import JobStatus, Step, StopReason, next_status
from ddp_launcher.protocol import assert_never
from ddp_launcher.protocol import node as m
from ddp_launcher.protocol.files import FileUsed
from ddp_launcher.settings.schema import SweepSettings
from ddp_launcher.system.extras import ExtraOff
from ddp_launcher.system.network import LOOPBACK

_MOST_NODES_LOST = 10  # a job that has lost so many nodes is not retried, since it may be what brings them down
_REVIEW_EVERY_S = 5
_NO_GROUP = (
    "Job {num} had several ranks, but none formed a process group, so each probably trained a model of its own. "
    "The usual causes: no call to init_process_group(); Lightning without strategy='ddp' and devices equal to "
    "nproc_per_node; Accelerator() on the CPU without cpu=True; transformers' Trainer without use_cpu=True."
)


class Coordinator:
    def __init__(
        self, settings: SweepSettings, placer: Placer[JobState], publish: Callable[[events.SweepEvent], None]
    ) -> None:
        """`publish` must not block, or call back into the coordinator."""
        self._settings, self._placer, self._publish = settings, placer, publish
        self._now = 0.0
        self._timers = sched.scheduler(lambda: self._now, lambda _: None)
        self._senders: dict[str, Callable[[m.ToNode], None]] = {}  # for each node that can still be reached
        self._losses: list[str] = []  # a description of each node's loss
        self._jobs: dict[int, JobState] = {}  # the jobs that have not ended
        self._attempts: dict[int, Attempt] = {}
        self._attempt_ids = itertools.count()
        self._ready: deque[Attempt] = deque()  # prepared, and held back by `stagger_s`
        self._recalled: set[int] = set()  # attempts that a resize has stopped before their start
        self._requested_slot: inputs.RequestSlot | None = None
        self._cancelled_jobs: set[int] = set()
        # The cores are shared by the largest of these so far, since a thread count can change a score. So jobs get no
        # more threads in a short last batch, or after a resize to fewer jobs.
        self._batch_size = self._sweepers_limit = 1
        self._most_at_once = sys.maxsize  # a search's own `n_jobs`, which jobs that run again have to keep too
        self._is_halted = self._is_stopped = False  # see `Halt` and `StopSweep`
        self._is_staggering = False  # less than `stagger_s` has passed since the last start
        self._shared_files = SharedFiles(settings.shared_files or ())
        self._health = health.Health()
        self._held: list[JobState] = []  # see `events.JobHeld`
        self._is_review_due = False
        self._warned_of: set[str] = set()

    @property
    def is_idle(self) -> bool:
        return not self._jobs

    def advance(self, now: float) -> float | None:
        """Run the timers that are due. Returns the seconds until the next one."""
        self._now = now
        return self._timers.run(blocking=False)

    def handle(self, message: inputs.Input) -> None:  # noqa: C901  # one short case for each input
        match message:
            case inputs.ExpectBatch(first, size, at_once):
                self._batch_size = max(self._batch_size, size)
                self._sweepers_limit = max(self._sweepers_limit, at_once or size)
                self._most_at_once = at_once or sys.maxsize
                for name, node in self._placer.nodes.items():
                    threads = self._placer.threads(first.demand, node, self._jobs_side_by_side)
                    self._send(name, None, m.Warm(first.spec.env_set, threads))
            case inputs.Submit(job, last_status, is_suspect):
                self._submit(JobState(job, job.spec.max_restarts, last_status, is_suspect=is_suspect))
            case inputs.RequestSlot():
                self._requested_slot = message
                self._offer_slot()
            case inputs.PrunerAnswer(attempt_id):
                # A suspect job runs to its end, since the pruner may have judged it by another job's values.
                is_suspect = attempt_id in self._attempts and self._attempts[attempt_id].state.is_suspect
                self._to_attempt(attempt_id, replace(message, prune=False) if is_suspect else message)
            case inputs.CancelJob(num):
                self._cancelled_jobs.add(num)
                if state := self._jobs.get(num):
                    self._stop_job(state, m.Stop(StopReason.CANCEL, self._settings.grace_s))
            case inputs.Resize(n_jobs):
                self._resize(n_jobs)
            case inputs.TakeStacks(num):
                self._take_stacks(num)
            case inputs.Halt():
                self._halt()
            case inputs.StopSweep(stop, cause):
                self._stop_sweep(stop, cause)
            case inputs.ForwardSignal(signum):
                for name in self._senders:
                    self._send(name, None, m.Signal(signum))
            case inputs.StartRecorded(attempt_id):
                if self._is_staggering:
                    self._timers.enter(self._settings.stagger_s, 0, self._end_stagger)
                self._to_attempt(attempt_id, message)
            case inputs.NodeAdded(info, send):
                self._senders[info.name] = send
                self._placer.add_node(info)
                self._health.note_cards(info.name, info.devices)
                self._place_jobs()
            case inputs.NodeLost(name, reason, are_jobs_at_fault):
                self._lose_node(name, reason, are_jobs_at_fault)
            case inputs.NodeDropped(name):
                self._senders.pop(name, None)
                self._placer.remove_node(name)
            case inputs.NodeEvent(name, from_node):
                if attempt := self._attempts.get(from_node.attempt_id):  # else its node was declared lost
                    self._on_node_event(name, attempt, from_node.event)
            case inputs.ReviewGrants():
                self._review_grants(message)
            case inputs.WarnOnce(topic, text):
                self._warn_once(topic, text)
            case _:
                assert_never(message)

    # Starting jobs.

    def _submit(self, state: JobState) -> None:
        job, self._jobs[state.job.num] = state.job, state
        # An earlier run's ranks may live on a lost node.
        state.may_still_run = state.last_status is not JobStatus.WAITING
        self._publish(events.JobQueued(job))
        if job.num in self._cancelled_jobs:
            self._end_queued(state, StopReason.CANCEL)
        elif self._is_halted:
            self._end_queued(state, StopReason.INTERRUPT)
        elif not self._placer.can_ever_run(job.demand):
            self._end_stranded(state)
        else:
            self._placer.add(state, job.demand)
            self._place_jobs()

    @property
    def _jobs_side_by_side(self) -> int:
        return min(self._batch_size, self._sweepers_limit)

    def _place_jobs(self) -> None:
        self._settle_held()
        for state, lease in iter(self._placer.take, None):
            shares = self._placer.shares(state.job.demand, lease, self._jobs_side_by_side)
            master_addr = self._placer.nodes[lease[0].node].address if len(lease) > 1 else LOOPBACK
            layout = Layout(shares, master_addr, self._placer.is_cluster)
            state.attempt_id = attempt_id = next(self._attempt_ids)
            self._attempts[attempt_id] = Attempt(attempt_id, state, layout, self._settings.grace_s)
            for name, share in shares.items():
                self._send(name, attempt_id, m.Prepare(state.job.spec, share, self._settings.master_port))
        if node := self._placer.limited:
            where = f" on {node.name}" * self._placer.is_cluster
            allows = f"the limit on {node.limit}{where} allows {max(1, node.most_ranks)} ranks at once"
            self._warn_once("limit", f"Jobs wait their turn: {allows}. Raise it to run more.")
        self._offer_slot()

    def _resize(self, n_jobs: int | None) -> None:
        self._placer.resize(n_jobs)
        self._sweepers_limit = max(self._sweepers_limit, n_jobs or sys.maxsize)  # a search drops its own limit
        self._most_at_once = sys.maxsize
        attempts = [attempt for attempt in self._attempts.values() if attempt.id not in self._recalled]
        # An attempt may wait long for another sweep's devices or for `stagger_s`, and must not start beyond the limit.
        unstarted = [attempt for attempt in reversed(attempts) if attempt.status is JobStatus.WAITING]
        for attempt in unstarted[: max(0, len(attempts) - n_jobs) if n_jobs else 0]:
            self._recalled.add(attempt.id)
            self._to_attempt(attempt.id, m.Stop(StopReason.INTERRUPT, grace_s=0))
        capacities = list(map(self._placer.capacity, {state.job.demand for state in self._jobs.values()}))
        running = sum(attempt.has_started for attempt in attempts)
        self._publish(events.Resized(n_jobs, running, capacities, self._is_halted))
        self._place_jobs()

    def _offer_slot(self) -> None:
        if self._requested_slot and (self.is_idle or self._placer.has_room(self._requested_slot.demand)):
            self._requested_slot = None
            self._publish(events.SlotFree())

    def _admit_ready(self) -> None:
        while self._ready and not self._is_staggering:
            attempt = self._ready.popleft()
            if attempt.status is JobStatus.WAITING:
                self._is_staggering = self._settings.stagger_s > 0
                self._health.note_start(attempt.state.job.num, attempt.places, self._now)
                self._publish(attempt.admit(self._placer.room(attempt.state.job.demand)))

    def _end_stagger(self) -> None:
        self._is_staggering = False
        self._admit_ready()

    def _review_grants(self, review: inputs.ReviewGrants) -> None:
        assert isinstance(self._placer, GrantPlacer)
        for grant in review.granted:
            self._placer.add_grant(grant)
        self._place_jobs()
        asked_for = [slot.demand] * min(slot.count, LOOK_AHEAD) if (slot := self._requested_slot) else []
        spare, missing = self._placer.take_spare(self._now), self._placer.missing(asked_for)
        self._publish(events.GrantsReviewed(missing, spare, frozenset(self._placer.nodes)))

    # Running attempts.

    def _on_node_event(self, node: str, attempt: Attempt, event: m.Event) -> None:
        match event:
            case m.Output() | m.ProgressBar() | m.Prompt():
                self._publish(event)
            case m.Metrics():
                self._publish(events.MetricsLogged(attempt.state.job, attempt.id, event))
            case m.Collected():
                self._publish(events.MetricsCollected(attempt.state.job, event))
            case m.Imported(files):
                self._publish(events.CodeImported(attempt.state.job, files))
            case m.Usage():
                self._publish(events.UsageMeasured(attempt.state.job, node, event))
            case FileUsed():
                self._check_file(attempt.state, node, event)
            case m.RankWarning(text):
                self._warn_once(text, text)
            case ExtraOff(extra):
                self._warn_once(extra.value, str(event))
            case m.Prepared(devices=devices):
                has_moved = self._placer.correct(attempt.state, node, devices)
                self._to_attempt(attempt.id, NodeReport(node, event))
                if has_moved:
                    self._place_jobs()
            case _:
                if isinstance(event, m.Ended) and event.node_lost:  # the node is leaving; its other jobs may still save
                    self._retire_node(node, event.problem or "")
                self._to_attempt(attempt.id, NodeReport(node, event))

    def _check_file(self, state: JobState, node: str, used: FileUsed) -> None:
        finding = self._shared_files.note(state.job, node, used)
        if isinstance(finding, Suspicion):
            self._publish(events.JobDoubted(state.job, finding, is_first=not state.is_suspect))
            state.is_suspect = True
        elif finding:
            self._publish(events.Notice(finding))

    def _take_stacks(self, num: int) -> None:
        attempt = next((attempt for attempt in self._attempts.values() if attempt.state.job.num == num), None)
        if attempt and attempt.has_started and attempt.active_nodes:
            self._to_attempt(attempt.id, inputs.TakeStacks(num))
        else:
            self._publish(events.StacksTaken(num, f"Job {num} has no running ranks."))

    def _to_attempt(self, attempt_id: int, event: AttemptInput) -> None:
        """Give an attempt an event, and carry out the effects. Events for an attempt that has ended are dropped."""
        if attempt := self._attempts.get(attempt_id):
            for effect in attempt.handle(event):
                self._carry_out(attempt, effect)

    def _carry_out(self, attempt: Attempt, effect: effects.Effect) -> None:
        match effect:
            case effects.Send(node, command):
                self._send(node, attempt.id, command)
            case effects.SetTimer(timer, delay_s):
                self._timers.enter(delay_s, 0, self._to_attempt, (attempt.id, timer))
            case effects.Publish(event):
                self._publish(event)
            case effects.ReadyToStart():
                self._ready.append(attempt)
                self._admit_ready()
            case effects.ReportFailure(failure):
                self._report_failure(attempt, failure)
            case effects.AnswerRank0(node, end_answer):
                may_run_again = self._will_retry(attempt) or self._will_hold(attempt)
                self._send(node, attempt.id, replace(end_answer, is_final=False) if may_run_again else end_answer)
            case effects.GiveUpNode(node):
                self._lose_node(node, f"did not report the end of job {attempt.state.job.num}")
            case effects.EndAttempt():
                self._end_attempt(attempt)
            case _:
                assert_never(effect)

    def _send(self, node: str, attempt_id: int | None, command: m.Command) -> None:
        if send := self._senders.get(node):
            send(m.ToNode(attempt_id, command))

    def _warn_once(self, topic: str, text: str) -> None:
        if topic not in self._warned_of:
            self._warned_of.add(topic)
            self._publish(events.Notice(text))

    # Stopping and ending jobs.

    def _stop_job(self, state: JobState, stop: m.Stop) -> None:
        if state.attempt_id is None:
            self._placer.remove(state)
            self._end_queued(state, stop.reason)
            self._place_jobs()
        else:
            self._to_attempt(state.attempt_id, stop)

    def _halt(self, reason: StopReason = StopReason.INTERRUPT) -> None:
        self._is_halted = True
        for state in [*self._held, *self._placer.clear()]:
            self._end_queued(state, reason)
        for attempt in list(self._attempts.values()):
            if attempt.status is JobStatus.WAITING:
                self._to_attempt(attempt.id, m.Stop(reason, grace_s=0))

    def _stop_sweep(self, stop: m.Stop, cause: str) -> None:
        if not (self._is_stopped or self.is_idle):
            grace = f"running jobs have {stop.grace_s:g} s to save and exit"
            hint = "" if self._settings.detach else " Ctrl-C ends them now."
            self._publish(events.Notice(f"{cause}: {grace}.{hint}"))
        self._is_stopped = True
        self._halt(stop.reason)
        for state in list(self._jobs.values()):
            self._stop_job(state, stop)

    def _report_failure(self, attempt: Attempt, failure: Failure) -> None:
        job, has_log = attempt.state.job, failure.rank is not None and attempt.has_started
        log_path = job.spec.console_log(failure.rank or 0, attempt.state.starts - 1) if has_log else None
        surroundings = [("Devices", ",".join(attempt.devices))] + [
            (f"Also on device {place.name(self._placer.is_cluster)}", failures.describe_program(program))
            for (place, _), program in attempt.other_programs.items()
        ]
        report = failures.report(job.title, failure, log_path, attempt.status, surroundings)
        self._publish(events.FailureFound(job, report))
        self._weigh_failure(attempt, failure)
        if not self._will_retry(attempt):  # do not wait for the attempt's end, since its ranks may take long to stop
            self._apply_failure_policy()

    def _apply_failure_policy(self) -> None:
        if self._settings.on_failure == "stop" and not self._is_halted:
            self._halt()

    def _will_retry(self, attempt: Attempt) -> bool:
        state, failure = attempt.state, attempt.failure
        if failure is None or self._is_halted or attempt.status is JobStatus.CANCELLED:
            return False
        is_allowed = state.nodes_lost < _MOST_NODES_LOST if failure.node_lost else state.restarts_left > 0
        return is_allowed and self._placer.can_ever_run(state.job.demand)

    def _end_attempt(self, attempt: Attempt) -> None:
        state, failure = attempt.state, attempt.failure
        del self._attempts[attempt.id]
        self._placer.release(state)
        state.attempt_id = None
        self._health.note_end(state.job.num, has_succeeded=attempt.status in (JobStatus.DONE, JobStatus.PRUNED))
        self._review_health()
        if attempt.has_started or failure:
            state.last_status, state.last_failure = attempt.status, failure
        if failure and self._will_retry(attempt):
            if failure.node_lost:  # that is seldom the job's fault, so it costs no restart
                state.nodes_lost += 1
            else:
                state.restarts_left -= 1
            self._queue_again(state)
        elif failure and self._will_hold(attempt):
            self._held.append(state)
            self._publish(events.JobHeld(state.job, failure))
        elif attempt.id in self._recalled and attempt.status is JobStatus.INTERRUPTED and not self._is_halted:
            self._placer.add(state, state.job.demand, first=True)
            for stranded in self._placer.take_stranded():  # a node may have been lost meanwhile
                self._end_stranded(stranded)
        elif attempt.status is JobStatus.DONE:
            if attempt.ranks.formed_no_group:
                self._warn_once("no group", _NO_GROUP.format(num=state.job.num))
            status = next_status(attempt.status, Step.DOUBT) if state.is_suspect else attempt.status
            self._end(state, status, result=attempt.ranks.returned[0])
        else:
            self._end(state, attempt.status, failure)
        self._place_jobs()

    def _queue_again(self, state: JobState) -> None:
        self._publish(events.JobQueued(state.job, state.last_failure, state.starts))
        self._placer.add(state, state.job.demand, first=True, avoids=state.failed_on)

    def _end_stranded(self, state: JobState) -> None:
        failure = Failure(f"it does not fit on the nodes that are left: {'; '.join(self._losses)}", node_lost=True)
        self._publish(events.FailureFound(state.job, failures.report(state.job.title, failure, None)))
        self._end_queued(state, StopReason.FAILURE, failure)

    def _end_queued(self, state: JobState, reason: StopReason, failure: Failure | None = None) -> None:
        self._end(state, next_status(JobStatus.WAITING, reason), failure)

    def _end(
        self, state: JobState, status: JobStatus, failure: Failure | None = None, result: m.Returned | None = None
    ) -> None:
        del self._jobs[state.job.num]
        if state in self._held:
            self._held.remove(state)
        # A search never tries a failed trial again, so a failure that may be a card's fault does not become final.
        is_in_doubt = state.starts and state.last_status is JobStatus.FAILED and self._health.has_strike(state.job.num)
        if status is JobStatus.INTERRUPTED and not is_in_doubt:
            status, failure = state.last_status, state.last_failure  # as the table left its latest attempt, if any
        failure = None if status is JobStatus.CANCELLED else failure
        self._publish(events.JobEnded(state.job, status, result, failure, state.starts, state.callbacks_ran))
        if failure:
            self._apply_failure_policy()
        if self.is_idle:
            self._offer_slot()

    # Cards and nodes that fail job after job.

    def _weigh_failure(self, attempt: Attempt, failure: Failure) -> None:
        state, places, job = attempt.state, attempt.places, attempt.state.job
        # Without a rank, it is a deadlock, a shared file or a lost node, and none of those points to a card.
        may_be_the_place = not failure.node_lost and (failure.rank is not None or not attempt.has_started)
        if attempt.status is JobStatus.FAILED and may_be_the_place:
            crowded = frozenset(place for place, _ in attempt.other_programs)
            fits_elsewhere = self._placer.fits_without(job.demand, places | self._placer.set_aside)
            can_rerun = fits_elsewhere and not state.callbacks_ran  # `on_job_end` is called only once
            self._health.note_failure(
                job.num, places, self._now, crowded=crowded, failed_before=state.failed_on, can_rerun=can_rerun
            )
            self._review_health()
        state.failed_on |= places

    def _review_health(self, *, is_last_call: bool = False) -> None:
        review = self._health.review(self._now, is_last_call=is_last_call)
        self._placer.set_aside, self._placer.last_choices = self._health.set_aside, self._health.last_choices
        unfinished = [num for num in review.excused if num in self._jobs]
        for num in unfinished:
            self._jobs[num].restarts_left += 1
        for text in health.describe(review, unfinished, self._placer.is_cluster):
            self._publish(events.Notice(text))
        if self._health.has_strikes and not self._is_review_due:  # a job outlasts a failure, or a card's rest ends
            self._is_review_due = True
            self._timers.enter(_REVIEW_EVERY_S, 0, self._review_in_time)

    def _review_in_time(self) -> None:
        self._is_review_due = False
        if not self.is_idle:
            self._review_health()
            self._place_jobs()

    def _will_hold(self, attempt: Attempt) -> bool:
        is_last_failure = attempt.status is JobStatus.FAILED and not attempt.state.restarts_left
        return is_last_failure and not self._is_halted and self._health.may_excuse(attempt.state.job.num)

    def _settle_held(self) -> None:
        """Queues the held jobs whose failure is excused, and ends those for which that can no longer happen."""
        if self._held and len(self._held) == len(self._jobs):
            self._review_health(is_last_call=True)
        for state in sorted(self._held, key=lambda state: not state.restarts_left):
            others = len(self._jobs) - len(self._held)  # the jobs that run or wait
            is_excused = state.restarts_left > 0
            may_run = is_excused or (others and self._health.may_excuse(state.job.num))
            if not (may_run and self._placer.can_ever_run(state.job.demand)):
                self._end(state, JobStatus.FAILED, state.last_failure)
            elif is_excused and others < self._most_at_once:
                self._held.remove(state)
                state.restarts_left -= 1
                self._queue_again(state)

    # Losing nodes.

    def _lose_node(self, name: str, reason: str, are_jobs_at_fault: bool = False) -> None:
        self._senders.pop(name, None)
        self._retire_node(name, reason)
        for attempt in [attempt for attempt in self._attempts.values() if name in attempt.active_nodes]:
            attempt.state.may_still_run |= attempt.has_started
            if are_jobs_at_fault and attempt.has_started:
                self._to_attempt(attempt.id, Failure(f"node {name} {reason}"))
            self._to_attempt(attempt.id, NodeReport(name, m.Ended(reason, node_lost=True)))

    def _retire_node(self, name: str, reason: str) -> None:
        """Place no further job on this node. Queued jobs that need it fail, or wait for another node to join."""
        if name not in self._placer.nodes:
            return
        self._losses.append(f"node {name} {reason}")
        if not self._is_stopped:
            self._publish(events.Notice(f"Going on without {name}, which {reason}"))
        if wait_s := self._placer.waits_for_nodes_s:
            self._placer.is_waiting_for_nodes = True
            self._timers.enter(wait_s, 0, self._stop_waiting_for_nodes, (len(self._losses),))
        for state in self._placer.remove_node(name):
            self._end_stranded(state)
        if wait_s and not all(self._placer.has_nodes_for(state.job.demand) for state in self._jobs.values()):
            self._publish(events.Notice(f"Jobs that need more nodes wait up to {wait_s:g} s for some to join."))
        self._place_jobs()

    def _stop_waiting_for_nodes(self, losses: int) -> None:
        if losses == len(self._losses):  # else a later loss has a timer of its own
            self._placer.is_waiting_for_nodes = False
            for state in self._placer.take_stranded():
                self._end_stranded(state)
            self._place_jobs()
