"""torch's TCPStore, served from a socket of ours. Importing this module imports torch."""

import contextlib
import functools
import os
import queue
from collections.abc import Iterator
from datetime import timedelta

from torch.distributed import TCPStore

from ddp_launcher.system import network
from ddp_launcher.system.inbox import Inbox
from ddp_launcher.system.threads import start_thread

_CONNECT_S = 20
_connecting: dict[tuple[str, int], Inbox[TCPStore | None]] = {}


def serve(port: int, *, loopback: bool) -> TCPStore:
    """Open a server, on any free port for 0. Raises OSError if the port is taken.

    Left to itself, torch would listen on all interfaces.
    """
    with network.bind(port, loopback=loopback) as listener:
        listener.listen(4096)
        open_server = functools.partial(
            TCPStore,
            network.LOOPBACK,
            listener.getsockname()[1],
            is_master=True,
            wait_for_workers=False,
            multi_tenant=True,
            master_listen_fd=listener.fileno(),
        )
        try:
            with _stderr_dropped_on_error():  # torch logs its refusal too, with advice that does not apply here
                server = open_server(use_libuv=True)
        except RuntimeError:  # torch was built without libuv, or its libuv server cannot take a listening socket yet
            server = open_server(use_libuv=False)
        listener.detach()  # the server closes the socket
        return server


@contextlib.contextmanager
def _stderr_dropped_on_error() -> Iterator[None]:
    """What native code writes meanwhile is passed on only if the block succeeds."""
    read_end, write_end = os.pipe()
    os.set_blocking(read_end, False)
    with open(read_end, "rb") as held_back, open(write_end, "wb"), open(os.dup(2), "wb") as stderr:
        os.dup2(write_end, 2)
        try:
            yield
        finally:
            os.dup2(stderr.fileno(), 2)
        stderr.write(held_back.read() or b"")


def connect(host: str, port: int) -> TCPStore | None:
    """A client, or None while no store answers. The probe spares us torch's back-off and its warnings."""
    if network.own_address_towards(host, port) is None:
        return None
    # torch waits for ever on a server that accepts and stays silent, so that is left to a thread.
    pending = _connecting.get((host, port))
    if pending is None:
        pending = _connecting[host, port] = Inbox()
        start_thread(_connect, host, port, pending)
        wait_s = _CONNECT_S
    else:
        wait_s = 0
    try:
        store = pending.get(timeout=wait_s)
    except queue.Empty:
        return None
    del _connecting[host, port]
    return store


def _connect(host: str, port: int, result: Inbox[TCPStore | None]) -> None:
    try:
        result.put(TCPStore(host, port, is_master=False, timeout=timedelta(seconds=_CONNECT_S)))
    except RuntimeError:
        result.put(None)
