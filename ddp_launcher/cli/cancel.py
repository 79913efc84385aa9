"""`hydra-ddp cancel DIR [JOB...]`"""

import argparse
import time
from pathlib import Path

from ddp_launcher.backends import queue
from ddp_launcher.cli import asking
from ddp_launcher.lifecycle import JobStatus
from ddp_launcher.store import requests

_END_S = 3  # a job that still runs this long after its cancel is using its grace period
_STACKS_S = 5
_UNFINISHED = (JobStatus.WAITING, JobStatus.RUNNING)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("dir", type=Path, metavar="DIR", help="the sweep's folder (hydra.sweep.dir)")
    parser.add_argument("jobs", type=int, nargs="*", metavar="JOB", help="job numbers; none stops the whole sweep")


def execute(arguments: argparse.Namespace) -> None:
    sweep_dir, statuses = arguments.dir, asking.read_statuses(arguments.dir, arguments.jobs)
    is_queued = queue.is_queued(sweep_dir)
    if not arguments.jobs:
        if is_queued:
            _log_stacks(sweep_dir, statuses)
            queue.cancel(sweep_dir)
        else:
            asking.tell(sweep_dir, [requests.CancelSweep()], otherwise="nothing was cancelled")
        asking.note_cancel(sweep_dir)
        print("Cancelling the sweep.")
        return
    # An interrupted job runs again when its allocation is requeued.
    can_cancel = (*_UNFINISHED, JobStatus.INTERRUPTED) if is_queued else _UNFINISHED
    jobs = [job for job in arguments.jobs if statuses[job] in can_cancel]
    # Highest number first, so that a waiting job is cancelled before a running job frees a slot for it.
    cancels = [requests.CancelJob(job) for job in sorted(set(jobs), reverse=True)]
    if is_queued:  # an allocation that is pending finds the requests when it starts
        for request in cancels:
            requests.send(sweep_dir, request)
    elif jobs:
        asking.tell(sweep_dir, cancels, otherwise="nothing was cancelled")
    if jobs:  # a job may end by itself before the request reaches it
        statuses |= _wait_for_ends(sweep_dir, jobs)
        jobs = [job for job in jobs if statuses[job] in (*can_cancel, JobStatus.CANCELLED)]
    for job in [job for job in arguments.jobs if job not in jobs]:
        print(f"Job {job} has ended already: {statuses[job]}.")
    if jobs:
        print(f"Cancelling job{'s' * (len(jobs) > 1)} {', '.join(map(str, jobs))}.")


def _log_stacks(sweep_dir: Path, statuses: dict[int, JobStatus]) -> None:
    """Slurm signals the ranks itself, so they may be gone before the leader could ask where they are."""
    deadline = time.monotonic() + _STACKS_S
    asked = [requests.ShowStacks(job) for job, status in statuses.items() if status is JobStatus.RUNNING]
    asking.ask_while(sweep_dir, asked, has_leader=lambda _: time.monotonic() < deadline)


def _wait_for_ends(sweep_dir: Path, jobs: list[int]) -> dict[int, JobStatus]:
    deadline = time.monotonic() + _END_S
    while True:
        statuses = asking.read_statuses(sweep_dir)
        if time.monotonic() > deadline or not any(statuses.get(job) in _UNFINISHED for job in jobs):
            return statuses
        time.sleep(0.1)
