"""Job numbers, which are unique in a folder's table although Hydra counts each run's jobs from 0."""

import itertools
from collections import defaultdict
from collections.abc import Hashable

from ddp_launcher.coordinator.job import Job
from ddp_launcher.history.earlier import EarlierRuns
from ddp_launcher.store.record import JobRecord
from ddp_launcher.store.table import request_key, request_of


class Numbers:
    def __init__(self, earlier: EarlierRuns) -> None:
        self._holders: dict[int, list[JobRecord]] = defaultdict(list)  # the earlier jobs of the table
        self._own: dict[Hashable, list[int]] = defaultdict(list)  # by request, of those that can be resumed
        self._reserved: set[int] = set()
        self._in_run: set[int] = set()
        for record in earlier.table():
            self._holders[record.job].append(record)
            if earlier.is_resumable(record):
                self._own[request_of(record)].append(record.job)
                self._reserved.add(record.job)
        self._lowest_free = 1 + max(self._holders, default=-1)
        self._end_of_batch = 0

    def expect(self, end: int) -> None:
        """The sweeper is about to use the numbers below `end`."""
        self._end_of_batch = end

    def choose(self, job: Job, continued: JobRecord | None) -> int:
        """Under a resume, a job keeps the number that the table has for it, and a new job gets a free one."""
        earlier_num = [continued.job] if continued else []
        own = self._own[_request(job)] or earlier_num  # equal jobs have several
        preferred = [num for num in (*earlier_num, job.num) if num in own]
        hydras = [] if job.num in self._reserved else [job.num]
        wanted = [job.num] if job.depends_on_num else [*preferred, *own, *hydras]
        free = itertools.count(self._lowest_free)
        return next(num for num in itertools.chain(wanted, free) if num not in self._in_run)

    def take(self, job: Job, continued: JobRecord | None) -> dict[JobRecord, int]:
        """Returns new numbers for the other jobs that have this job's. A trial keeps its number in any case."""
        self._in_run.add(job.num)
        self._lowest_free = max(self._lowest_free, job.num + 1)
        renumbered = {}
        for other in self._holders.pop(job.num, ()):
            if not (other is continued or other.trial or request_of(other) == _request(job)):
                renumbered[other] = num = max(self._lowest_free, self._end_of_batch)
                self._holders[num].append(other)
                self._lowest_free = num + 1
        return renumbered


def _request(job: Job) -> Hashable:
    return request_key(job.overrides, job.variables, job.config_name)
