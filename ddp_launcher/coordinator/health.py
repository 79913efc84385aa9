"""Finding a card or a node that fails job after job, while the others' jobs run. It has no threads, clock or I/O.

Such a card is free again at once, so it would take and fail most of the queue. No error's text shows whether the card
or the job is at fault, so only the pattern counts:

- A failure is a *strike* against its cards while the jobs on other cards run well. If most of the node's cards fail,
  it is a strike against the node while other nodes' jobs run well. Otherwise it is the job's own failure.
- A strike is dropped when a job ends well in that place, or when its own job fails in an unsuspected place too.
- With strikes from three jobs, a place is set aside for a while. Those failures are *excused*: they cost no restart.

So a wrong conclusion costs an idle card and a further try of three jobs. It never ends a job.
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from ddp_launcher.coordinator.placement import Place, Places

_JOBS_IN_A_ROW = 3
_FIRST_REST_S = (
    600  # then the place gets one more job, since a full card may be free by now. Each further rest doubles.
)
_MOST_STRIKES_OF_A_JOB = 10  # so that no job is tried for ever


@dataclass(eq=False)
class _Strike:
    job: int
    places: Places  # where the attempt ran, without the places in which a job has ended well since
    began: int  # this and `failed` are ticks
    failed: int
    blamed: Places = frozenset()  # those places or their nodes
    is_excused: bool = False


@dataclass
class Review:
    """What has changed since the last review."""

    excused: list[int] = field(default_factory=list)  # a job's number for each failure
    set_aside: dict[Place, list[int]] = field(default_factory=dict)  # with the jobs that it has failed
    cleared: list[Place] = field(default_factory=list)  # back in use, since the failures were not its fault
    rested: list[Place] = field(default_factory=list)  # back in use, on trial

    def as_notices(self, is_cluster: bool) -> list[str]:
        notices = []
        if self.set_aside:
            jobs = ",".join(map(str, sorted({job for jobs in self.set_aside.values() for job in jobs})))
            notices.append(
                f"Setting aside {_name(self.set_aside, is_cluster)}: jobs {jobs} failed there in a row, while other "
                "jobs ran. They run again elsewhere, which uses no restart."
            )
        if self.cleared:
            notices.append(f"Using {_name(self.cleared, is_cluster)} again, since jobs fail elsewhere too.")
        if self.rested:
            notices.append(f"Trying {_name(self.rested, is_cluster)} again.")
        return notices


class Health:
    def __init__(self) -> None:
        self.back_at: dict[Place, float] = {}  # the places that are set aside
        self._ticks = itertools.count()  # they put the attempts' starts and ends in order
        self._cards: defaultdict[str, set[str]] = defaultdict(set)  # by node
        self._running: dict[int, tuple[Places, int]] = {}  # by job: where, and the tick at which it began
        self._failed_at: dict[Place, int] = {}
        self._succeeded_at: dict[Place, int] = {}
        self._crowded: set[Place] = set()  # cards that had another program on them at their last failure
        self._strikes: list[_Strike] = []
        self._strikes_of: Counter[int] = Counter()
        self._rests: Counter[Place] = Counter()

    def note_cards(self, node: str, devices: Iterable[str]) -> None:
        self._cards[node].update(devices)

    def note_start(self, job: int, places: Places) -> None:
        self._running[job] = places, next(self._ticks)
        for place in places:
            if place.device is not None:  # Ray names a node's cards only as it grants them
                self._cards[place.node].add(place.device)

    def note_end(self, job: int, *, has_succeeded: bool) -> None:
        places, _ = self._running.pop(job, (frozenset(), 0))
        if has_succeeded:
            self._succeeded_at.update(dict.fromkeys(places, next(self._ticks)))
            for strike in self._strikes:
                strike.places -= places

    def note_failure(self, job: int, places: Places, *, crowded: Places, failed_before: Places, can_move: bool) -> None:
        """`crowded` are the cards that had another program on them. `can_move` is whether the job fits elsewhere."""
        _, began = self._running.pop(job, (places, next(self._ticks)))
        self._failed_at.update(dict.fromkeys(places, failed := next(self._ticks)))
        self._crowded = self._crowded - places | crowded
        suspected = {place for strike in self._strikes if strike.job != job for place in strike.blamed}
        is_second_opinion = failed_before and failed_before.isdisjoint(places)
        if is_second_opinion and not any(place.is_among(suspected) for place in places):
            self._strikes = [strike for strike in self._strikes if strike.job != job]
        elif can_move and self._strikes_of[job] < _MOST_STRIKES_OF_A_JOB:
            self._strikes_of[job] += 1
            self._strikes.append(_Strike(job, places, began, failed))

    def may_excuse(self, job: int) -> bool:
        """Whether a failure of this job may yet prove to be its card's or its node's fault."""
        return any(strike.job == job and not strike.is_excused for strike in self._strikes)

    def review(self, now: float) -> Review:
        """Call it after each failure and each end of an attempt, and when a time in `back_at` has come."""
        review, against = Review(), defaultdict(list)
        for strike in self._strikes:
            strike.blamed = self._blame(strike)
            for place in strike.blamed:
                against[place].append(strike)
        self._strikes = [strike for strike in self._strikes if strike.blamed]
        bad = {place: strikes for place, strikes in against.items() if self._is_bad(place, strikes)}
        for place, back_at in list(self.back_at.items()):
            if place not in bad or back_at <= now:
                del self.back_at[place]
                if Place(place.node) not in bad or place in bad:  # else the card's whole node is set aside now
                    (review.rested if place in bad else review.cleared).append(place)
        self._rests = Counter({place: count for place, count in self._rests.items() if place in bad})
        unexcused = [strike for strike in self._strikes if not (strike.is_excused or strike.blamed.isdisjoint(bad))]
        for strike in unexcused:
            strike.is_excused = True
            review.excused.append(strike.job)
            for place in strike.blamed & bad.keys() - self.back_at.keys():
                self.back_at[place] = now + _FIRST_REST_S * 2 ** self._rests[place]
                self._rests[place] += 1
                review.set_aside[place] = sorted({each.job for each in bad[place]})
        return review

    def _blame(self, strike: _Strike) -> Places:
        """Goes by what has happened everywhere since the failed attempt began."""
        failing = {place for place, tick in self._failed_at.items() if tick > strike.began}
        succeeded = {place for place, tick in self._succeeded_at.items() if tick > strike.began}
        fine = succeeded.union(*(places for places, _ in self._running.values())) - failing
        # Another program explains a card's failure by itself, however many of the cards have one.
        unexplained = Counter(place.node for place in failing - self._crowded)
        failing_nodes = {
            node for node, count in unexplained.items() if Place(node) in failing or 2 * count > len(self._cards[node])
        }
        failing_nodes |= {place.node for place in self.back_at if place.device is None}
        if not (own_nodes := {place.node for place in strike.places} & failing_nodes):
            return strike.places if fine else frozenset()
        if len({place.node for place in fine} - failing_nodes) < len(failing_nodes):
            return frozenset()
        return frozenset(map(Place, own_nodes - {place.node for place in succeeded}))

    def _is_bad(self, place: Place, strikes: list[_Strike]) -> bool:
        # Jobs that began together and failed together may only have met a bug a moment before the other nodes' jobs.
        is_job_after_job = max(strike.began for strike in strikes) > min(strike.failed for strike in strikes)
        if len({strike.job for strike in strikes}) < _JOBS_IN_A_ROW or not is_job_after_job:
            return False
        first = min(strike.began for strike in strikes)
        outlasting = (each for places, began in self._running.values() if began < first for each in places)
        return place.device is not None or place.node not in {each.node for each in outlasting}


def _name(places: Iterable[Place], is_cluster: bool) -> str:
    """Such as "device 3", "devices a:2,a:3" or "node b"."""
    kinds = defaultdict(list)
    for place in sorted(places, key=str):
        kinds["node" if place.device is None else "device"].append(place.name(is_cluster))
    return " and ".join(f"{kind}{'s' * (len(names) > 1)} {','.join(names)}" for kind, names in kinds.items())
