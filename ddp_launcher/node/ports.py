"""Holding a job's port from before its ranks start until they have all ended."""

import contextlib
import errno
import itertools
import socket
from collections.abc import Iterator
from pathlib import Path

from ddp_launcher.errors import LauncherError
from ddp_launcher.system import network

DEFAULT_BASE = 20000


class HeldByAnotherJob(OSError):
    pass


class Port(contextlib.AbstractContextManager["Port"]):
    """Raises OSError if the port is busy."""

    def __init__(self, number: int, *, loopback: bool) -> None:
        self.number = number
        # We bind the TCP port without listening, so that rank 0 can still serve on it. But two launchers can both do
        # that. So the UDP port of the same number is their lock: it has the same scope, and ends with its process.
        with contextlib.ExitStack() as opened:
            lock = opened.enter_context(socket.socket(socket.AF_INET, socket.SOCK_DGRAM))
            try:
                lock.bind((network.LOOPBACK, number))
            except OSError as error:
                raise HeldByAnotherJob(*error.args) if error.errno == errno.EADDRINUSE else error from None
            network.bind(number, loopback=False).close()  # a server on any address makes it busy
            opened.enter_context(network.bind(number, loopback=loopback))
            self.release = opened.pop_all().close

    def __exit__(self, *_: object) -> None:
        self.release()


def hold_port(base: int, job_num: int, *, loopback: bool) -> Port:
    for number in candidates(base, job_num, _first_ephemeral_port()):
        try:
            return Port(number, loopback=loopback)
        except OSError as error:
            if error.errno not in (errno.EADDRINUSE, errno.EACCES):
                raise
    raise LauncherError(f"Every port is busy, starting from hydra.launcher.master_port={base}.")


def candidates(base: int, job_num: int, first_ephemeral: int) -> Iterator[int]:
    """From `base + job_num` upwards, wrapping to the base before the ephemeral ports; then downwards from the base."""
    end = first_ephemeral if base < first_ephemeral else 65536
    own = base + job_num % (end - base)
    return itertools.chain(range(own, end), range(base, own), range(base - 1, 1023, -1))


def _first_ephemeral_port() -> int:
    try:
        return int(Path("/proc/sys/net/ipv4/ip_local_port_range").read_text().split()[0])
    except OSError:
        return 49152  # macOS
