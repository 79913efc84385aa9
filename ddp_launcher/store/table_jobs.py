"""Which records make up a folder's one table, over all its runs, and under which numbers."""

import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence

from ddp_launcher.store.records import JobRecord, current_jobs, latest_search


def split_table(records: Sequence[JobRecord], *, is_live: bool = False) -> tuple[list[JobRecord], list[JobRecord]]:
    """The table's jobs, in order, and the superseded jobs. If two jobs share a number, one is renumbered in place.

    A job is superseded by a later run's job with the same `request_key`, as after an edit of the config file, and a
    trial by a later search. A job that never started supersedes nothing once its run has ended.
    """
    by_request, first_name = defaultdict(list), first_config_name(records)
    for record in records:
        if not record.trial:
            by_request[request_key(record.overrides, record.variables, record.config_name or first_name)].append(record)
    table = latest_search(records)
    for same in by_request.values():
        # Replaced jobs count here, or a rerun with other overrides would bring back the job that one had superseded.
        last_run = max(record.run for record in [each for each in same if each.attempts or is_live] or same)
        if all(record.replaced for record in same if record.run == last_run):
            last_run = max(record.run for record in same)
        table += [record for record in same if record.run == last_run and not record.replaced]
    in_table = set(map(id, table))
    return _number_uniquely(table), [record for record in records if id(record) not in in_table]


def request_key(overrides: Sequence[str], variables: str | None, config_name: str | None) -> Hashable:
    """What the user has asked for, apart from the content of the config files and the code."""
    return frozenset(override.lstrip("+") for override in overrides), variables, config_name


def first_config_name(records: Iterable[JobRecord]) -> str | None:
    """Records of earlier releases name no config. They count as having the folder's earliest known one."""
    named = [record for record in records if record.config_name]
    return min(named, key=lambda record: record.run).config_name if named else None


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
