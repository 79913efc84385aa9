"""Watching one attempt for stalls and deadlocks. Like the attempt, it takes events and returns effects."""

import itertools
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

from ddp_launcher.coordinator import deadlock
from ddp_launcher.coordinator import failure as failures
from ddp_launcher.coordinator.effects import Effect, Publish, Send, SetTimer, Timer
from ddp_launcher.coordinator.events import JobWatched, Notice, StacksTaken
from ddp_launcher.coordinator.failure import Failure
from ddp_launcher.coordinator.job import Job
from ddp_launcher.lifecycle import StopReason
from ddp_launcher.protocol.watch import Look, RankView, Seen
from ddp_launcher.whereabouts import describe, summarize

_LOOK_EVERY_S, _SHORTEST_PAUSE_S = 5.0, 0.2
# Calls that do not match often crash a rank instead, and gloo's own error then gets the time to come first.
_QUIET_BEFORE_DEADLOCK_S = 10
_STALL_HINT = "Hint: hydra-ddp cancel ends this job, and hydra.launcher.on_stall=fail ends each job that stalls."


@dataclass
class _Round:
    """One look at all nodes. The next routine one begins when each of them has answered."""

    look: Look
    is_on_request: bool
    answers: dict[str, Seen] = field(default_factory=dict)

    @property
    def views(self) -> list[RankView]:
        return sorted((view for seen in self.answers.values() for view in seen.ranks), key=lambda view: view.rank)

    @property
    def quiet_s(self) -> float:
        return min((seen.quiet_s for seen in self.answers.values()), default=0)


class Watch:
    def __init__(self, job: Job) -> None:
        self._job, self._stall_s = job, job.stall_s or float("inf")
        self._pause_s = max(_SHORTEST_PAUSE_S, min(_LOOK_EVERY_S, self._stall_s / 4))
        self._numbers = itertools.count()
        self._rounds: dict[int, _Round] = {}
        self._quiet_s = 0.0
        # The part of that time in which we have kept looking. The rest passed while Ctrl-Z or a scheduler had
        # suspended the sweep, and must not fail the job.
        self._watched_quiet_s = 0.0
        self._stall: str | None = None  # where the ranks are, while the job is marked as stalled
        # A job that pauses in every epoch gets one notice, and a further one only for a much longer pause.
        self._notice_after_s, self._has_given_notice = self._stall_s, False
        self.hang: tuple[Failure, StopReason] | None = None  # set once the job has to be ended
        self._has_looked_before_stop = False
        self.last_views: list[RankView] | None = None  # the answer to `look_before_stop`

    def look_before_stop(self, nodes: Collection[str]) -> Iterator[Effect]:
        """Fills `last_views`. Only the first call looks."""
        if not self._has_looked_before_stop:
            self._has_looked_before_stop = True
            look = Look(next(self._numbers), in_full=True, is_logged=True, is_before_stop=True)
            self._rounds[look.number] = _Round(look, is_on_request=False)
            yield from (Send(node, look) for node in nodes)

    def start(self) -> Iterator[Effect]:
        yield SetTimer(Timer.LOOK, self._pause_s)

    def look(self, nodes: Collection[str], *, is_on_request: bool = False) -> Iterator[Effect]:
        in_full = is_on_request or self._has_news(self._quiet_s + self._pause_s)
        look = Look(next(self._numbers), in_full, is_logged=is_on_request)
        self._rounds[look.number] = _Round(look, is_on_request)
        return (Send(node, look) for node in nodes)

    def on_seen(self, node: str, seen: Seen) -> None:
        if seen.number in self._rounds:
            self._rounds[seen.number].answers[node] = seen

    def conclude(self, nodes: Collection[str], *, is_running: bool) -> Iterator[Effect]:
        """Ends each round that all these nodes have answered. Once the attempt is stopping, only requests count."""
        for each in [each for each in self._rounds.values() if each.answers.keys() >= set(nodes)]:
            del self._rounds[each.look.number]
            if each.look.is_before_stop:
                self.last_views = each.views
            elif each.is_on_request:
                yield Publish(StacksTaken(self._job.num, self._describe_for_request(each)))
            elif is_running:
                self._find_hang(each)
                yield from self._follow_progress(each)
                yield from self.start()

    def _find_hang(self, seen: _Round) -> None:
        self._watched_quiet_s = min(seen.quiet_s, self._watched_quiet_s + self._pause_s)
        has_stalled = self._watched_quiet_s >= self._stall_s and seen.look.in_full and seen.views
        if seen.quiet_s >= _QUIET_BEFORE_DEADLOCK_S and deadlock.is_deadlock(seen.views):
            self.hang = failures.from_deadlock(seen.views), StopReason.DEADLOCK
        elif has_stalled and self._job.fails_on_stall:
            self.hang = failures.from_stall(self._stall_s, seen.views), StopReason.STALL

    def _has_news(self, quiet_s: float) -> bool:
        """Whether so long a silence calls for a mark, a notice or the job's end, which all need the ranks' stacks."""
        is_due_for_notice = quiet_s >= self._notice_after_s and not self._has_given_notice
        return is_due_for_notice or (quiet_s >= self._stall_s and (self._stall is None or self._job.fails_on_stall))

    def _follow_progress(self, seen: _Round) -> Iterator[Effect]:
        if seen.quiet_s < self._quiet_s or seen.quiet_s < self._stall_s:
            if self._has_given_notice:
                self._notice_after_s = 2 * self._quiet_s
                yield Publish(Notice(f"{self._job.title} goes on."))
            self._stall, self._has_given_notice = None, False
        self._quiet_s = seen.quiet_s
        if seen.look.in_full and seen.views and self._has_news(seen.quiet_s):
            self._stall = summarize(seen.views)
            if seen.quiet_s >= self._notice_after_s and not self._job.fails_on_stall:
                self._has_given_notice = True
                title = f"{self._job.title} has shown no progress for {seen.quiet_s:.0f} s, and is left running"
                yield Publish(Notice(f"{_with_stacks(title, seen.views)}\n  {_STALL_HINT}"))
        yield Publish(JobWatched(self._job, seen.quiet_s, self._stall))

    def _describe_for_request(self, seen: _Round) -> str:
        if not seen.views:
            return f"{self._job.title} has no running ranks."
        return _with_stacks(f"{self._job.title} last showed progress {seen.quiet_s:.0f} s ago", seen.views)


def _with_stacks(title: str, views: list[RankView]) -> str:
    return "\n  ".join([f"{title}: {summarize(views)}", *describe(views).splitlines()])
