"""`hydra-ddp cancel DIR [JOB...]`"""

import argparse
import time
from pathlib import Path

from ddp_launcher.backends import queue
from ddp_launcher.errors import LauncherError
from ddp_launcher.lifecycle import JobStatus
from ddp_launcher.store import lock, records, requests
from ddp_launcher.store.table_jobs import split_table

# How long to wait for the leader. A network file system may take a minute to show a new file to another host.
# Some do not share locks between hosts, so we wait briefly even if the sweep's folder seems unlocked.
_ANSWER_S, _ANSWER_WITHOUT_LOCK_S = 90, 3
_END_S = 3  # a job that still runs this long after its cancel is using its grace period
_UNFINISHED = (JobStatus.WAITING, JobStatus.RUNNING)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("dir", type=Path, metavar="DIR", help="the sweep's folder (hydra.sweep.dir)")
    parser.add_argument("jobs", type=int, nargs="*", metavar="JOB", help="job numbers; none stops the whole sweep")


def execute(arguments: argparse.Namespace) -> None:
    sweep_dir, statuses = arguments.dir, _read_statuses(arguments.dir)
    if unknown := [job for job in arguments.jobs if job not in statuses]:
        raise LauncherError(f"The sweep in {sweep_dir} has no job {unknown[0]}. `hydra-ddp status` lists its jobs.")
    is_queued = queue.is_queued(sweep_dir)
    if not arguments.jobs:
        if is_queued:
            queue.cancel(sweep_dir)
        else:
            _send_and_wait(sweep_dir, [requests.ALL])
        print("Cancelling the sweep.")
        return
    # An interrupted job runs again when its allocation is requeued.
    can_cancel = (*_UNFINISHED, JobStatus.INTERRUPTED) if is_queued else _UNFINISHED
    jobs = [job for job in arguments.jobs if statuses[job] in can_cancel]
    if is_queued:  # an allocation that is pending finds the requests when it starts
        for name in requests.latest_first(map(str, jobs)):
            requests.send(sweep_dir, name)
    elif jobs:
        _send_and_wait(sweep_dir, requests.latest_first(map(str, jobs)))
    if jobs:  # a job may end by itself before the request reaches it
        statuses |= _wait_for_ends(sweep_dir, jobs)
        jobs = [job for job in jobs if statuses[job] in (*can_cancel, JobStatus.CANCELLED)]
    for job in [job for job in arguments.jobs if job not in jobs]:
        print(f"Job {job} has ended already: {statuses[job]}.")
    if jobs:
        print(f"Cancelling job{'s' * (len(jobs) > 1)} {', '.join(map(str, jobs))}.")


def _read_statuses(sweep_dir: Path) -> dict[int, JobStatus]:
    return {record.job: record.status for record in split_table(records.read_sweep(sweep_dir), is_live=True)[0]}


def _send_and_wait(sweep_dir: Path, names: list[str]) -> None:
    sent, started = [requests.send(sweep_dir, name) for name in names], time.monotonic()
    try:
        while [request for request in sent if requests.is_waiting(request)]:
            if time.monotonic() - started > (_ANSWER_S if lock.is_locked(sweep_dir) else _ANSWER_WITHOUT_LOCK_S):
                raise LauncherError(f"No running sweep has answered in {sweep_dir}, so nothing was cancelled.")
            time.sleep(0.05)
    finally:
        for request in sent:
            request.unlink(missing_ok=True)


def _wait_for_ends(sweep_dir: Path, jobs: list[int]) -> dict[int, JobStatus]:
    deadline = time.monotonic() + _END_S
    while True:
        statuses = _read_statuses(sweep_dir)
        if time.monotonic() > deadline or not any(statuses.get(job) in _UNFINISHED for job in jobs):
            return statuses
        time.sleep(0.1)
