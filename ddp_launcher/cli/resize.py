"""`hydra-ddp resize DIR N`"""

import argparse
from pathlib import Path

from ddp_launcher.backends import queue
from ddp_launcher.cli import asking
from ddp_launcher.errors import LauncherError
from ddp_launcher.settings import parsers
from ddp_launcher.store import requests


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("dir", type=Path, metavar="DIR", help="the sweep's folder (hydra.sweep.dir)")
    parser.add_argument("n_jobs", metavar="N", help="how many jobs may run at once, or auto for as many as fit")


def execute(arguments: argparse.Namespace) -> None:
    sweep_dir, n_jobs = arguments.dir, parsers.JOB_COUNT.check("N", arguments.n_jobs)
    asking.read_statuses(sweep_dir)  # it refuses a folder without a sweep
    if queue.is_queued(sweep_dir):
        print(_resize_allocations(sweep_dir, n_jobs))
        return
    (answer,) = asking.ask(sweep_dir, [requests.Resize(n_jobs or 0)], otherwise="n_jobs is unchanged")
    if answer is None:
        raise LauncherError(f"The sweep in {sweep_dir} has ended before it could be resized.")
    print(answer)


def _resize_allocations(sweep_dir: Path, n_jobs: int | None) -> str:
    """Each allocation has a leader with its own `n_jobs`. Those that start later, or again, read the saved number."""
    with queue.resizing(sweep_dir, n_jobs) as running:
        to_send = [requests.Resize(n_jobs or 0, index) for index in running]
        answers = asking.ask_while(
            sweep_dir, to_send, lambda request: not queue.has_leader_ended(sweep_dir, request.allocation)
        )
        answered = {index: answer for index, answer in zip(running, answers, strict=True) if answer}
        if not (answered or queue.is_queued(sweep_dir)):
            raise LauncherError(f"The sweep in {sweep_dir} has ended before it could be resized.")
    lines = [f"Allocation {index}: {answer}" for index, answer in answered.items()]
    lines.append(f"Each allocation that starts from now on has n_jobs={n_jobs or 'auto'}.")
    if silent := [index for index in running if not (index in answered or queue.has_leader_ended(sweep_dir, index))]:
        lines += [f"Allocation {index} has not answered, and may keep its old n_jobs." for index in silent]
        raise LauncherError("\n".join(lines))
    return "\n".join(lines)
