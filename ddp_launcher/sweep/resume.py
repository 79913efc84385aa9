"""Whether a job has to run, or an earlier run's result is kept instead."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from ddp_launcher.coordinator.job import Job
from ddp_launcher.errors import LauncherError
from ddp_launcher.lifecycle import JobStatus
from ddp_launcher.store.history import Entry
from ddp_launcher.store.records import JobRecord
from ddp_launcher.store.sweep_folder import SweepFolder

log = logging.getLogger(__name__)

MoveJob = Callable[[Job, int, str | None], Job]  # from a job, its new number, and a folder or None for the default


@dataclass(frozen=True)
class Entered:
    job: Job  # in the folder that its record names
    entry: Entry
    is_finished: bool = False  # by an earlier run
    value: object = None


def enter_job(job: Job, folder: SweepFolder, move_job: MoveJob, *, must_run: bool = False) -> Entered:
    if (num := folder.number_for(job)) != job.num:
        job = move_job(job, num, None)
    entry = folder.enter(job)
    if (own_folder := folder.job_folder(entry.record)) != job.spec.output_dir:
        job = move_job(job, job.num, own_folder)
    is_finished, value = (False, None) if must_run else saved_result(entry.record, folder)
    return Entered(job, entry, is_finished, value)


def saved_result(record: JobRecord, folder: SweepFolder) -> tuple[bool, object]:
    """Whether the record's job need not run again, and if so, what it has returned."""
    # A search keeps a failed trial as a result, whereas a grid runs a failed job again.
    if record.status in folder.final_statuses or (record.trial and record.status is JobStatus.FAILED):
        try:
            value = folder.saved_value(record)
        except LauncherError as reason:
            log.warning(f"Job {record.job} runs again, since {reason}.")
        else:
            folder.code.warn_if_other(record)
            return True, value
    return False, None


def stand_in(record: JobRecord, folder: SweepFolder, like: Job) -> Job:
    """A finished job from its record, without the cost of composing it. It has `like`'s config, so it must not run."""
    spec = replace(like.spec, num=record.job, output_dir=folder.job_folder(record))
    identity: dict[str, Any] = {
        "fingerprint": record.fingerprint,
        "resolved": record.resolved,
        "variables": record.variables,
    }
    return replace(like, spec=spec, given=record.overrides, overrides=record.overrides, trial=record.trial, **identity)
