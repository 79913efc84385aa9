"""Finding a card or a node that fails job after job, while the others' jobs run. It has no threads, clock or I/O.

Such a card is free again at once, so it would take and fail most of the queue. No error's text shows whether the card
or the job is at fault, so only the pattern counts. Each failure is a *strike* against the place where it happened:

- It points to its cards if most of the node's other cards do not fail, and to the node if most other nodes do not.
- When strikes of three jobs point to a place, that is set aside for a while. They are *excused*, and cost no restart.
- A strike is dropped when a later job does well in that place, when its own job fails in an unsuspected place too, or
  when no job does well anywhere.

Blaming a good card costs a further try of its jobs, and some idle time. Missing a bad one leaves its jobs failed.
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from ddp_launcher.coordinator.placement import Place, Places

_JOBS_IN_A_ROW = 3
# After its rest, a place gets one more job, since a full card may be free by then. Each further rest is twice as long.
_FIRST_REST_S = 600
_OUTLAST_S = 60  # a job does well once it has run this long, plus twice as long as the job that failed before it
_MOST_UNDECIDED = 6  # strikes against one card. Older ones are dropped, so that a search learns of its failures.
_MOST_STRIKES_OF_A_JOB = 10  # so that no job is tried for ever


class _Attempt(NamedTuple):
    places: Places
    began: int  # a tick, which puts starts and ends in order even where their times are equal
    began_s: float


@dataclass(eq=False)
class _Strike:
    job: int
    places: Places  # where the attempt ran, without the places in which a job has done well since
    began: int  # this and `failed` are ticks
    failed: int
    seconds: float
    points_to: Places = frozenset()  # those places, their nodes, or nothing while too many others fail too
    is_excused: bool = False


@dataclass
class Review:
    """What has changed since the last review."""

    excused: list[int] = field(default_factory=list)  # a job's number for each failure
    set_aside: set[Place] = field(default_factory=set)
    cleared: list[Place] = field(default_factory=list)  # back in use, since the failures were not its fault
    rested: list[Place] = field(default_factory=list)  # back in use, on trial


class Health:
    def __init__(self) -> None:
        self._back_at_s: dict[Place, float] = {}  # the places that are set aside
        self._ticks = itertools.count()
        self._cards: defaultdict[str, set[str]] = defaultdict(set)  # by node
        self._running: dict[int, _Attempt] = {}  # by job
        self._failed_at: dict[Place, int] = {}  # only places whose latest job has failed
        self._succeeded_at: dict[Place, int] = {}
        self._crowded: set[Place] = set()  # cards that had another program on them at their last failure
        self._strikes: list[_Strike] = []
        self._strikes_of: Counter[int] = Counter()
        self._failed_in_two_places: set[int] = set()  # jobs that are more likely at fault than either place
        self._rests: Counter[Place] = Counter()

    @property
    def set_aside(self) -> Places:
        return frozenset(self._back_at_s)

    @property
    def last_choices(self) -> Places:
        """Their latest job has failed. A place with a strike is not among them, since its next job has to decide."""
        return frozenset(self._failed_at).difference(*(strike.places for strike in self._strikes))

    @property
    def has_strikes(self) -> bool:
        return bool(self._strikes)

    def has_strike(self, job: int) -> bool:
        return any(strike.job == job for strike in self._strikes)

    def may_excuse(self, job: int) -> bool:
        """Whether a failure of this job may yet prove to be its card's or its node's fault."""
        return any(strike.job == job and not strike.is_excused for strike in self._strikes)

    def note_cards(self, node: str, devices: Iterable[str]) -> None:
        self._cards[node].update(devices)

    def note_start(self, job: int, places: Places, now_s: float) -> None:
        self._running[job] = _Attempt(places, next(self._ticks), now_s)
        for place in places:
            if place.device is not None:  # Ray names a node's cards only as it grants them
                self._cards[place.node].add(place.device)

    def note_end(self, job: int, *, has_succeeded: bool) -> None:
        if (attempt := self._running.pop(job, None)) and has_succeeded:
            self._note_success(attempt.places)

    def note_failure(
        self, job: int, places: Places, now_s: float, *, crowded: Places, failed_before: Places, can_rerun: bool
    ) -> None:
        """`crowded` are the cards with another program. `can_rerun` is whether the job could run again elsewhere."""
        attempt = self._running.pop(job, None) or _Attempt(places, next(self._ticks), now_s)
        self._failed_at.update(dict.fromkeys(places, failed := next(self._ticks)))
        self._crowded = self._crowded - places | crowded
        suspected = {place for strike in self._strikes if strike.job != job for place in strike.points_to}
        has_moved = failed_before and failed_before.isdisjoint(places)
        if has_moved:
            self._failed_in_two_places.add(job)
        if has_moved and not any(place.is_among(suspected) for place in places):  # so the job itself is at fault
            self._strikes = [strike for strike in self._strikes if strike.job != job]
        elif can_rerun and self._strikes_of[job] < _MOST_STRIKES_OF_A_JOB:
            self._strikes_of[job] += 1
            self._strikes.append(_Strike(job, places, attempt.began, failed, now_s - attempt.began_s))

    def review(self, now_s: float, *, is_last_call: bool = False) -> Review:
        """`is_last_call` means that no further job will show whose fault the undecided failures were."""
        self._weigh_strikes(now_s)
        review, against = Review(), defaultdict(list)
        for strike in self._strikes:
            for place in strike.points_to:
                against[place].append(strike)
        bad = {place for place, strikes in against.items() if self._is_bad(place, strikes, is_last_call)}
        for place, back_at_s in list(self._back_at_s.items()):
            if place not in bad or back_at_s <= now_s:
                del self._back_at_s[place]
                (review.rested if place in bad else review.cleared).append(place)
        self._rests = Counter({place: count for place, count in self._rests.items() if place in bad})
        for strike in self._strikes:
            if not strike.is_excused and strike.points_to & bad:
                strike.is_excused = True
                review.excused.append(strike.job)
                review.set_aside |= strike.points_to & bad - self._back_at_s.keys()
        for place in review.set_aside:
            self._back_at_s[place] = now_s + _FIRST_REST_S * 2 ** self._rests[place]
            self._rests[place] += 1
        return review

    def _note_success(self, places: Places) -> None:
        self._succeeded_at.update(dict.fromkeys(places, next(self._ticks)))
        for place in places:
            self._failed_at.pop(place, None)
        for strike in self._strikes:
            strike.places -= places
            strike.points_to -= places | {Place(place.node) for place in places}

    def _weigh_strikes(self, now_s: float) -> None:
        """Finds what each undecided strike points to, and drops those that have lost their ground."""
        for attempt in self._running.values() if self._strikes else ():
            earlier = [each for each in self._strikes if each.places & attempt.places and each.failed < attempt.began]
            if earlier and now_s - attempt.began_s > _OUTLAST_S + 2 * max(each.seconds for each in earlier):
                self._note_success(attempt.places)
        kept, undecided = [], Counter[Places]()
        for strike in reversed(self._strikes):
            if strike.is_excused:
                kept += [strike] if strike.points_to else []
            elif strike.places and (points_to := self._find_suspects(strike)) is not None:
                strike.points_to = points_to
                undecided[strike.places] += not points_to
                kept += [strike] if undecided[strike.places] <= _MOST_UNDECIDED else []
        self._strikes = kept[::-1]

    def _find_suspects(self, strike: _Strike) -> Places | None:
        """By what has happened since the failed attempt began. Empty while too many fail; None if nothing runs well."""
        failing = {place for place, tick in self._failed_at.items() if tick > strike.began}
        succeeded = {place for place, tick in self._succeeded_at.items() if tick > strike.began}
        fine = succeeded.union(*(attempt.places for attempt in self._running.values())) - failing
        if not fine:
            return None
        failing_nodes = self._find_failing_nodes(failing)
        if not (own_nodes := {place.node for place in strike.places} & failing_nodes):
            return strike.places
        fine_nodes = {place.node for place in fine} - failing_nodes
        suspects = own_nodes - {place.node for place in succeeded} if len(fine_nodes) >= len(failing_nodes) else ()
        return frozenset(map(Place, suspects))

    def _find_failing_nodes(self, failing: set[Place]) -> set[str]:
        """Those on which most cards fail. Another program explains a card's failure, so such a card does not count."""
        counts = Counter(place.node for place in failing - self._crowded)
        whole_nodes = {place.node for place in (*failing, *self._back_at_s) if place.device is None}
        return whole_nodes | {node for node, count in counts.items() if 2 * count > len(self._cards[node])}

    def _is_bad(self, place: Place, strikes: list[_Strike], is_last_call: bool) -> bool:
        if any(strike.is_excused for strike in strikes):
            return True
        jobs = len({strike.job for strike in strikes} - self._failed_in_two_places)
        # Jobs that began together and failed together may only have met a bug a moment before the other nodes' jobs.
        is_job_after_job = max(strike.began for strike in strikes) > min(strike.failed for strike in strikes)
        if is_last_call:
            return (jobs > 1 and is_job_after_job) or place in self._crowded
        there = [each for each in self._running.values() if any(own.is_among({place}) for own in each.places)]
        has_next_job = any(each.began > strikes[-1].failed for each in there)  # its end will decide
        # A node has several jobs at once. One that has outlived all these failures shows that the node works.
        has_survivor = place.device is None and any(each.began < min(one.began for one in strikes) for each in there)
        return jobs >= _JOBS_IN_A_ROW and is_job_after_job and not (has_next_job or has_survivor)


def describe(review: Review, running_again: Iterable[int], is_cluster: bool) -> list[str]:
    """The notices for the log."""
    notices = []
    if review.set_aside:
        again = ",".join(map(str, sorted(set(running_again))))
        notices.append(
            f"Setting aside {_name(review.set_aside, is_cluster)}: jobs fail there, while other jobs run. "
            f"To see whose fault that is, these run again elsewhere, which uses no restart: {again or 'none'}."
        )
    if review.cleared:
        notices.append(f"Using {_name(review.cleared, is_cluster)} again: the failures were not its fault.")
    if review.rested:
        notices.append(f"Trying {_name(review.rested, is_cluster)} again.")
    return notices


def _name(places: Iterable[Place], is_cluster: bool) -> str:
    """Such as "device 3", "devices a:2,a:3" or "node b"."""
    kinds = defaultdict(list)
    for place in sorted(places, key=str):
        kinds["node" if place.device is None else "device"].append(place.name(is_cluster))
    return " and ".join(f"{kind}{'s' * (len(names) > 1)} {','.join(names)}" for kind, names in kinds.items())
