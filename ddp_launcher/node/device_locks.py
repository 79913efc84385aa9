"""Taking turns at this machine's GPUs with other sweeps, also of other users.

A lock is a listening socket in Linux's abstract namespace, named after the card. It is no file, so nobody can plant or
link one. It ends with its process, and the kernel itself says who holds it.
"""

import contextlib
import errno
import pwd
import socket
import struct
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence

from ddp_launcher.node.devices import identify, used_by_others
from ddp_launcher.node.fork_server.pool import Cancelled

_TRY_EVERY_S = 0.1
_GIVE_WAY_S = 3 * _TRY_EVERY_S  # for a sweep that has asked for a device meanwhile to take it


class DeviceLocks:
    def __init__(self, pool: Sequence[str], jobs_per_device: int, environ: Mapping[str, str]) -> None:
        self._pool, self._jobs_per_device, self._environ = pool, jobs_per_device, environ
        self._addresses: dict[str, str] = {}
        self._locks: dict[str, socket.socket] = {}  # these four are by address, since a card has several names
        self._jobs: Counter[str] = Counter()
        self._given_way_until: dict[str, float] = {}
        self._questions: dict[str, socket.socket] = {}
        self._mutex = threading.Lock()

    @contextlib.contextmanager
    def holding(
        self, planned: Sequence[str], *, is_fixed: bool, stopped: threading.Event, on_wait: Callable[[str], None]
    ) -> Iterator[tuple[str, ...]]:
        """Gives as many devices as were planned, and others of the pool where those are taken.

        It takes all at once or none, so two sweeps never hold a half each.
        """
        has_said = False
        while True:
            with self._mutex:
                devices, holders = self._take(planned, planned if is_fixed else self._pool)
            if devices:
                break
            if holders and not has_said:
                has_said = True
                on_wait(", ".join(f"device {name} is held by {holder}" for name, holder in holders.items()))
            if stopped.wait(_TRY_EVERY_S):
                raise Cancelled
        try:
            yield devices
        finally:
            with self._mutex:
                self._jobs.subtract(self._addresses[name] for name in devices)
                self._release_idle(give_way=True)

    def _take(self, planned: Sequence[str], pool: Sequence[str]) -> tuple[tuple[str, ...], dict[str, str]]:
        unknown = identify([name for name in pool if name not in self._addresses], self._environ)
        self._addresses.update({name: f"\0hydra-ddp-launcher/{card[-80:]}" for name, card in unknown.items()})
        load = {name: self._jobs[self._addresses[name]] for name in pool}
        free = [name for name in pool if load[name] < self._jobs_per_device and not self._gives_way(name)]
        in_use = used_by_others(free, self._environ) if len(free) > len(planned) else set()
        taken: list[str] = []
        holders = {}
        for name in sorted(free, key=lambda name: (load[name] or name in in_use, name not in planned)):
            if len(taken) < len(planned):
                if self._lock(self._addresses[name]):
                    taken.append(name)
                elif holder := self._ask_holder(self._addresses[name]):
                    holders[name] = holder
        devices = tuple(name for name in pool if name in taken) if len(taken) == len(planned) else ()
        self._jobs.update(self._addresses[name] for name in devices)
        self._release_idle(give_way=False)
        return devices, holders

    def _gives_way(self, name: str) -> bool:
        return time.monotonic() < self._given_way_until.get(self._addresses[name], 0)

    def _lock(self, address: str) -> bool:
        if address not in self._locks:
            lock = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
            try:
                lock.bind(address)
            except OSError as error:
                lock.close()
                if error.errno == errno.EADDRINUSE:
                    return False
                raise
            lock.listen(socket.SOMAXCONN)
            self._locks[address] = lock
        return True

    def _release_idle(self, *, give_way: bool) -> None:
        for address in [address for address in self._locks if not self._jobs[address]]:
            with self._locks.pop(address) as lock, contextlib.suppress(OSError):
                if give_way:
                    lock.accept()[0].close()  # raises if nobody has asked
                    self._given_way_until[address] = time.monotonic() + _GIVE_WAY_S

    def _ask_holder(self, address: str) -> str | None:
        """None if it has just let go.

        The connection is never answered: it stays in the holder's queue, and shows that somebody waits. So we ask
        only once, until the holder hangs up.
        """
        if (asking := self._questions.get(address)) and _is_hung_up(asking):
            self._questions.pop(address).close()
        if address not in self._questions:
            asking = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
            if problem := asking.connect_ex(address):
                asking.close()
                return "another sweep" if problem == errno.EAGAIN else None  # its queue is full
            self._questions[address] = asking
        credentials = self._questions[address].getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        pid, uid, _ = struct.unpack("iII", credentials)
        with contextlib.suppress(KeyError):
            uid = pwd.getpwuid(uid).pw_name
        return f"process {pid} of user {uid}"


def _is_hung_up(connection: socket.socket) -> bool:
    try:
        return not connection.recv(1)
    except OSError as error:
        return not isinstance(error, BlockingIOError)
