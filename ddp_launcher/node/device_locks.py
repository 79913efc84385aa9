"""Taking turns at this machine's GPUs with other sweeps, also of other users. `device_turns.py` has the rules."""

import contextlib
import errno
import os
import pwd
import re
import socket
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from ddp_launcher.node.device_turns import DeviceTurns, Obstacle, Process, Request
from ddp_launcher.node.devices import identify, used_by_others
from ddp_launcher.node.fork_server.pool import Cancelled
from ddp_launcher.protocol.node import JobSpec
from ddp_launcher.settings.variables import DEVICE_LISTS, DEVICE_ORDER

_TRY_EVERY_S = 0.1
_PREFIX = "hydra-ddp-launcher/"


class AbstractSockets:
    """Names in Linux's abstract socket namespace. They end with their process, and are no files that need rights."""

    def __init__(self) -> None:
        self._held: dict[str, socket.socket] = {}

    def hold(self, name: str) -> bool:
        held = socket.socket(socket.AF_UNIX)
        try:
            held.bind(f"\0{_PREFIX}{name[-88:]}")
        except OSError as error:
            held.close()
            if error.errno == errno.EADDRINUSE:
                return False
            raise
        self._held[name] = held
        return True

    def release(self, name: str) -> None:
        self._held.pop(name).close()

    def names(self) -> list[str]:
        try:
            return re.findall(rf" @{_PREFIX}(\S+)", Path("/proc/net/unix").read_text("latin-1"))
        except OSError:  # some sandboxes hide the list; the locks still work, in no particular order
            return []


class DeviceLocks:
    def __init__(self, pool: Sequence[str], jobs_per_device: int, environ: Mapping[str, str]) -> None:
        # Ranks run the script's top level too, which may have set the order in this process by now.
        self._pool, self._environ = pool, {**environ, **_device_order(os.environ)}
        self._cards: dict[tuple[Sequence[str], str | None], dict[str, str]] = {}  # spares each job the driver's start
        process = Process(os.getpid(), os.getuid())
        self._turns = DeviceTurns(
            AbstractSockets(), process, jobs_per_device, lambda names: used_by_others(names, self._environ)
        )
        self._mutex = threading.Lock()

    @contextlib.contextmanager
    def holding(
        self,
        planned: Sequence[str],
        *,
        barred: Sequence[str] = (),
        job: JobSpec,
        stopped: threading.Event,
        on_wait: Callable[[str], None],
    ) -> Iterator[tuple[str, ...]]:
        """Waits for as many devices as were planned. Any of the pool will do, unless the job's env_set names them."""
        choices = self._pool if job.env_set.keys().isdisjoint(DEVICE_LISTS) else planned
        key = tuple(choices), job.env_set.get(DEVICE_ORDER)
        with self._mutex:
            if key not in self._cards:
                self._cards[key] = identify(choices, self._environ | _device_order(job.env_set))
        request = Request(
            job.run_id, planned, {name: card for name, card in self._cards[key].items() if name not in barred}
        )
        has_reported = False
        try:
            while not self._try_to_take(request):
                if request.obstacles and not has_reported:
                    has_reported = True
                    on_wait(", ".join(_describe(name, obstacle) for name, obstacle in request.obstacles.items()))
                if stopped.wait(_TRY_EVERY_S):
                    raise Cancelled
            yield request.taken
        finally:
            with self._mutex:
                self._turns.release(request)

    def _try_to_take(self, request: Request) -> bool:
        with self._mutex:
            return self._turns.try_to_take(request, time.monotonic())  # on Linux, all processes share this clock


def _device_order(environ: Mapping[str, str]) -> dict[str, str]:
    return {DEVICE_ORDER: environ[DEVICE_ORDER]} if DEVICE_ORDER in environ else {}


def _describe(device: str, obstacle: Obstacle) -> str:
    pid, uid = obstacle.process
    try:
        user = pwd.getpwuid(uid).pw_name
    except KeyError:
        user = str(uid)
    return f"device {device} {'goes first to' if obstacle.is_waiting else 'is held by'} process {pid} of user {user}"
