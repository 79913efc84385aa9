"""`hydra-ddp stacks DIR [JOB...]`"""

import argparse
from pathlib import Path

from ddp_launcher.cli import asking
from ddp_launcher.errors import LauncherError
from ddp_launcher.lifecycle import JobStatus
from ddp_launcher.store.requests import ShowStacks


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("dir", type=Path, metavar="DIR", help="the sweep's folder (hydra.sweep.dir)")
    parser.add_argument("jobs", type=int, nargs="*", metavar="JOB", help="job numbers; none shows every running job")


def execute(arguments: argparse.Namespace) -> None:
    statuses = asking.read_statuses(arguments.dir, arguments.jobs)
    jobs = sorted(set(arguments.jobs))
    running = [job for job in jobs or sorted(statuses) if statuses[job] is JobStatus.RUNNING]
    others = [f"Job {job} is not running: its status is {statuses[job]}." for job in jobs if job not in running]
    if not running:
        raise LauncherError("\n".join(others) or f"No job of the sweep in {arguments.dir} is running.")
    answers = asking.ask(arguments.dir, list(map(ShowStacks, running)), otherwise="there are no stacks to show")
    texts = [text or f"Job {job} has given no answer." for job, text in zip(running, answers, strict=True)]
    print("\n\n".join(texts + others))
