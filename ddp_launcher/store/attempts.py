"""`JobRecord.attempt_log`: when and where each attempt of a job ran, and how it ended.

Each function gives the record a new list, since copies of the record that wait to be written share the old list.
"""

from ddp_launcher.lifecycle import JobStatus
from ddp_launcher.store.records import JobRecord, LoggedAttempt


def attempts_of(record: JobRecord) -> list[LoggedAttempt]:
    """Oldest first. A record of an earlier release has no log, and describes only its last attempt."""
    if record.attempt_log or record.started_at is None:
        return record.attempt_log
    if record.seconds is None:
        status = JobStatus.RUNNING
    elif record.status is JobStatus.WAITING:  # for a retry, or for its turn in a resume
        status = JobStatus.FAILED if record.failure else JobStatus.INTERRUPTED
    else:
        status = record.status
    return [_latest_attempt(record, None, status)]


def note_start(record: JobRecord, launched_at: float) -> None:
    """Call it once the record's own fields describe the new attempt."""
    record.attempt_log = [*record.attempt_log, _latest_attempt(record, launched_at, JobStatus.RUNNING)]


def note_end(record: JobRecord) -> None:
    """Call it once the record's own fields say how the attempt ended. A job that waits again is being retried."""
    status = JobStatus.FAILED if record.status is JobStatus.WAITING else record.status
    *earlier, last = record.attempt_log
    record.attempt_log = [*earlier, _latest_attempt(record, last["launched_at"], status)]


def note_resume(record: JobRecord) -> None:
    """Saves what the record's own fields say of its last attempt, before a new attempt writes over them."""
    record.attempt_log = log = [attempt.copy() for attempt in attempts_of(record)]
    if log and log[-1]["seconds"] is None and record.progress_at:  # its launcher was killed
        log[-1]["seconds"] = round(max(0.0, record.progress_at - log[-1]["started_at"]), 3)


def _latest_attempt(record: JobRecord, launched_at: float | None, status: JobStatus) -> LoggedAttempt:
    return LoggedAttempt(
        launched_at=launched_at,
        started_at=record.started_at or 0,
        seconds=record.seconds,
        status=status.value,
        failure=record.failure,
        devices=record.devices,
        hosts=record.hosts,
    )
