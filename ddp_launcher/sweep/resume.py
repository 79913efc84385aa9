"""Whether a job has to run, or an earlier run's result stands for it."""

import logging
from collections.abc import Callable
from dataclasses import dataclass

from ddp_launcher.coordinator.job import Job
from ddp_launcher.errors import LauncherError
from ddp_launcher.lifecycle import JobStatus
from ddp_launcher.store.history import Entry
from ddp_launcher.store.sweep_folder import SweepFolder

log = logging.getLogger(__name__)

MoveJob = Callable[[Job, int, str | None], Job]  # gives the job with this number, in this folder or its default one


@dataclass(frozen=True)
class Entered:
    job: Job  # in the folder that its record names
    entry: Entry
    is_finished: bool = False  # by an earlier run
    value: object = None


def enter_job(job: Job, folder: SweepFolder, move_job: MoveJob) -> Entered:
    if (num := folder.number_for(job)) != job.num:
        job = move_job(job, num, None)
    entry = folder.enter(job)
    if (own_folder := folder.job_folder(entry.record)) != job.spec.output_dir:
        job = move_job(job, job.num, own_folder)
    # A failed trial is a result of its search, whereas a grid's failed job is work that is left.
    if entry.record.status in folder.final_statuses or (job.trial and entry.record.status is JobStatus.FAILED):
        try:
            return Entered(job, entry, is_finished=True, value=folder.saved_value(entry.record))
        except LauncherError as reason:
            log.warning(f"Job {job.num} runs again, since {reason}.")
    return Entered(job, entry)
