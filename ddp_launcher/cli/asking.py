"""What the commands that talk to a running sweep share: checking their arguments, and waiting for the leader."""

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

from ddp_launcher.backends import queue
from ddp_launcher.errors import LauncherError
from ddp_launcher.lifecycle import JobStatus
from ddp_launcher.store import lock, records, requests
from ddp_launcher.store.table import make_table

Asked = TypeVar("Asked", bound=requests.Request)

# How long to wait for the leader. A network file system may take a minute to show a new file to another host.
# Some do not share locks between hosts, so we wait briefly even if the sweep's folder seems unlocked.
_PATIENCE_S, _PATIENCE_WITHOUT_LOCK_S = 90, 3


def read_statuses(sweep_dir: Path, wanted_jobs: Sequence[int] = ()) -> dict[int, JobStatus]:
    """Every job's status by its number. Raises if the folder holds no sweep, or lacks one of `wanted_jobs`."""
    statuses = {record.job: record.status for record in make_table(records.read_sweep(sweep_dir), is_live=True).jobs}
    if unknown := [job for job in wanted_jobs if job not in statuses]:
        raise LauncherError(f"The sweep in {sweep_dir} has no job {unknown[0]}. `hydra-ddp status` lists its jobs.")
    return statuses


def tell(sweep_dir: Path, to_send: Sequence[requests.Request], *, otherwise: str) -> None:
    """Returns once every request is taken. If not, withdraws them and raises an error that ends with `otherwise`."""
    with _sending(sweep_dir, to_send) as sent:
        _wait_until_taken(sweep_dir, sent, otherwise)


def ask(sweep_dir: Path, to_send: Sequence[requests.Request], *, otherwise: str) -> list[str | None]:
    """Like `tell`, and returns each request's answer. That is None if the sweep has ended without giving one."""
    with _sending(sweep_dir, to_send) as sent:
        _wait_until_taken(sweep_dir, sent, otherwise)
        return _wait_for_answers(sweep_dir, sent, lambda _: True)


def ask_while(sweep_dir: Path, to_send: Sequence[Asked], has_leader: Callable[[Asked], bool]) -> list[str | None]:
    """For leaders that may end one by one. Returns each request's answer, or None if its leader has given none."""
    with _sending(sweep_dir, to_send) as sent:
        return _wait_for_answers(sweep_dir, sent, lambda position: has_leader(to_send[position]))


def note_cancel(sweep_dir: Path) -> None:
    """For `is_being_cancelled`. A cancelled sweep lives on while its jobs save."""
    with contextlib.suppress(OSError):
        _cancel_file(sweep_dir).touch()


def is_being_cancelled(sweep_dir: Path) -> bool:
    try:  # each run writes to the lock file at its start, so an older note is about an earlier run
        is_of_this_run = _cancel_file(sweep_dir).stat().st_mtime >= lock.lock_file(sweep_dir).stat().st_mtime
    except OSError:
        return False
    return is_of_this_run and queue.is_live(sweep_dir)


def _cancel_file(sweep_dir: Path) -> Path:
    return sweep_dir / ".ddp" / "cancelled"


@contextlib.contextmanager
def _sending(sweep_dir: Path, to_send: Sequence[requests.Request]) -> Iterator[list[requests.SentRequest]]:
    with contextlib.ExitStack() as cleanup:
        sent = []
        for request in to_send:
            sent.append(requests.send(sweep_dir, request))
            cleanup.callback(sent[-1].withdraw)
        yield sent


def _wait_until_taken(sweep_dir: Path, sent: list[requests.SentRequest], otherwise: str) -> None:
    for _ in _while_leader_may_act(sweep_dir):
        if not [request for request in sent if request.is_waiting()]:  # a list, so that each file is touched
            return
    raise LauncherError(f"No running sweep has answered in {sweep_dir}, so {otherwise}.")


def _wait_for_answers(
    sweep_dir: Path, sent: list[requests.SentRequest], is_expected: Callable[[int], bool]
) -> list[str | None]:
    answers: list[str | None] = [None] * len(sent)
    for _ in _while_leader_may_act(sweep_dir):
        answers = [request.read_answer() if text is None else text for request, text in zip(sent, answers, strict=True)]
        if not any(text is None and is_expected(position) for position, text in enumerate(answers)):
            break
    return answers


def _while_leader_may_act(sweep_dir: Path) -> Iterator[None]:
    """Yields many times a second, until the sweep is seen to have ended or our patience has run out."""
    started = checked = time.monotonic()
    while (now := time.monotonic()) < started + _PATIENCE_S:
        if now > checked + _PATIENCE_WITHOUT_LOCK_S:
            if not queue.is_live(sweep_dir):  # this may call squeue, so we ask seldom
                break
            checked = now
        yield
        time.sleep(0.05)
    yield
