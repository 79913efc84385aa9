"""Which records make up a folder's one table, over all its runs, and under which numbers."""

import itertools
from collections import defaultdict
from collections.abc import Hashable, Sequence

from ddp_launcher.store.records import JobRecord, current_jobs, latest_search


def split_table(records: Sequence[JobRecord], *, is_live: bool = False) -> tuple[list[JobRecord], list[JobRecord]]:
    """The table's jobs, in order, and the superseded jobs. If two jobs share a number, one is renumbered in place.

    A job is superseded by a later run's job with the same overrides and variables, as after an edit of the config
    file, and a trial by a later search. A job that never started supersedes nothing once its run has ended.
    """
    counting = [record for record in records if not record.replaced]
    by_overrides = defaultdict(list)
    for record in counting:
        if not record.trial:
            by_overrides[request_key(record.overrides, record.variables)].append(record)
    table = latest_search(counting)
    for same in by_overrides.values():
        last_run = max(record.run for record in [each for each in same if each.attempts or is_live] or same)
        table += [record for record in same if record.run == last_run]
    in_table = set(map(id, table))
    return _number_uniquely(table), [record for record in records if id(record) not in in_table]


def request_key(overrides: Sequence[str], variables: str | None) -> Hashable:
    """What the user has asked for, apart from the config files and the code."""
    return frozenset(override.lstrip("+") for override in overrides), variables


def _number_uniquely(table: list[JobRecord]) -> list[JobRecord]:
    """A run without `resume` numbers its jobs from 0 again. Its log shows those numbers, so older jobs get new ones."""
    current = set(map(id, current_jobs(table)))
    free_numbers = itertools.count(1 + max((record.job for record in table), default=0))
    numbered: dict[int, JobRecord] = {}
    for record in sorted(table, key=lambda record: (id(record) not in current, record.run, record.job)):
        if record.job in numbered:
            record.job = next(free_numbers)
        numbered[record.job] = record
    return [numbered[num] for num in sorted(numbered)]
