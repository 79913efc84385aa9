"""`JobRecord.attempt_log`: when and where each attempt of a job ran, and how it ended.

Each function gives the record a new list, since copies of the record that wait to be written share the old list.
"""

from ddp_launcher.coordinator.placement import Room
from ddp_launcher.lifecycle import JobStatus
from ddp_launcher.store.record import JobRecord, LoggedAttempt


def note_start(record: JobRecord, launched_at: float, room: Room) -> None:
    """Call it once the record's own fields describe the new attempt."""
    attempt = LoggedAttempt(
        launched_at=launched_at,
        started_at=record.started_at or 0,
        seconds=None,
        status=JobStatus.RUNNING.value,
        failure=None,
        devices=record.devices,
        hosts=record.hosts,
        free_devices=list(room.free_devices),
        n_jobs=room.n_jobs,
    )
    record.attempt_log = [*record.attempt_log, attempt]


def note_end(record: JobRecord) -> None:
    """Call it once the record's own fields say how the attempt ended. A job that waits again is being retried."""
    status = JobStatus.FAILED if record.status is JobStatus.WAITING else record.status
    *earlier, last = record.attempt_log
    ended: LoggedAttempt = {**last, "seconds": record.seconds, "status": status.value, "failure": record.failure}
    record.attempt_log = [*earlier, ended]


def note_resume(record: JobRecord) -> None:
    """If its launcher was killed, the last attempt ends with its last progress."""
    record.attempt_log = log = [attempt.copy() for attempt in record.attempt_log]
    if log and log[-1]["seconds"] is None and record.progress_at:
        log[-1]["seconds"] = round(max(0.0, record.progress_at - log[-1]["started_at"]), 3)
