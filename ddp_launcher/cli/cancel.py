"""`hydra-ddp cancel DIR [JOB...]`"""

import argparse
import time
from pathlib import Path

from ddp_launcher.backends import queue
from ddp_launcher.errors import LauncherError
from ddp_launcher.lifecycle import JobStatus
from ddp_launcher.store import lock, records, requests

# A network file system may take a minute to show a new file to another host. Not all of them share their locks.
_ANSWER_S, _ANSWER_WITHOUT_LOCK_S = 90, 3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("dir", type=Path, metavar="DIR", help="the sweep's folder (hydra.sweep.dir)")
    parser.add_argument("jobs", type=int, nargs="*", metavar="JOB", help="job numbers; none stops the whole sweep")


def execute(arguments: argparse.Namespace) -> None:
    sweep_dir, jobs = arguments.dir, []
    statuses = {record.job: record.status for record in records.current_jobs(records.read_sweep(sweep_dir))}
    is_queued = queue.is_queued(sweep_dir)
    for job in arguments.jobs:
        if job not in statuses:
            raise LauncherError(f"The sweep in {sweep_dir} has no job {job}. `hydra-ddp status` lists its jobs.")
        if statuses[job] in (JobStatus.WAITING, JobStatus.RUNNING) or (
            is_queued and statuses[job] is JobStatus.INTERRUPTED
        ):
            jobs.append(job)
        else:
            print(f"Job {job} has ended already: {statuses[job]}.")
    if arguments.jobs and not jobs:
        return
    if is_queued and not jobs:
        queue.cancel(sweep_dir)
    else:
        sent = [requests.send(sweep_dir, name) for name in requests.latest_first(map(str, jobs)) or [requests.ALL]]
        if not is_queued:  # an allocation that is pending finds them when it starts
            _wait_for_answer(sweep_dir, sent)
    print(f"Cancelling job{'s' * (len(jobs) > 1)} {', '.join(map(str, jobs))}." if jobs else "Cancelling the sweep.")


def _wait_for_answer(sweep_dir: Path, sent: list[Path]) -> None:
    deadline = time.monotonic() + (_ANSWER_S if lock.is_locked(sweep_dir) else _ANSWER_WITHOUT_LOCK_S)
    while any(path.exists() for path in sent):
        if time.monotonic() > deadline:
            for path in sent:
                path.unlink(missing_ok=True)
            raise LauncherError(f"No running sweep has answered in {sweep_dir}, so nothing was cancelled.")
        time.sleep(0.05)
