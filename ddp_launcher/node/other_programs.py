"""Which programs besides this sweep compute on a job's cards. A failure's report names them."""

import contextlib
import os
import queue
from collections.abc import Collection, Mapping, Sequence

import psutil

from ddp_launcher.node.devices import processes_on
from ddp_launcher.protocol.node import OtherProgram
from ddp_launcher.system.inbox import Inbox
from ddp_launcher.system.threads import start_thread

_DRIVER_WAIT_S = 3


def find_other_programs(
    devices: Sequence[str], environ: Mapping[str, str], rank_pids: Collection[int]
) -> list[OtherProgram] | None:
    """None if the driver does not answer in time, as it may not for a broken card. It may still list a dead rank."""
    answer: Inbox[list[OtherProgram] | None] = Inbox()

    def ask() -> None:
        found = None
        with contextlib.suppress(Exception):  # the report only lacks a line then
            found = _list(devices, environ, rank_pids)
        answer.put(found)

    start_thread(ask)
    with contextlib.suppress(queue.Empty):
        return answer.get(timeout=_DRIVER_WAIT_S)
    return None


def _list(devices: Sequence[str], environ: Mapping[str, str], rank_pids: Collection[int]) -> list[OtherProgram]:
    listed = [(device, *each) for device, sizes in processes_on(devices, environ).items() for each in sizes.items()]
    if not listed:
        return []
    ours = {os.getpid(), *rank_pids, *(child.pid for child in psutil.Process().children(recursive=True))}
    return [OtherProgram(device, pid, _describe(pid), size) for device, pid, size in listed if pid not in ours]


def _describe(pid: int) -> str:
    """Not the command line, which may hold a password."""
    try:
        process = psutil.Process(pid)
        return f"{process.name()}, of user {process.username()}"
    except psutil.Error:
        return "not visible from here"
