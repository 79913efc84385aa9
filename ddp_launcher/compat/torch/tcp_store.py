"""torch's TCPStore, served from a socket of ours. Importing this module imports torch."""

import queue
from datetime import timedelta

import torch
from torch.distributed import TCPStore

from ddp_launcher.system import network
from ddp_launcher.system.inbox import Inbox
from ddp_launcher.system.threads import start_thread

# The libuv server takes a listening socket only in later releases.
_LIBUV = torch.__version__ >= "2.7"
_CONNECT_S = 20
_connecting: dict[tuple[str, int], Inbox[TCPStore | None]] = {}


def serve(port: int, *, loopback: bool) -> TCPStore:
    """Open a server, on any free port for 0. Raises OSError if the port is taken.

    Left to itself, torch would listen on all interfaces.
    """
    with network.bind(port, loopback=loopback) as listener:
        listener.listen(4096)
        port = listener.getsockname()[1]
        return TCPStore(
            network.LOOPBACK,
            port,
            is_master=True,
            wait_for_workers=False,
            multi_tenant=True,
            master_listen_fd=listener.detach(),
            use_libuv=_LIBUV,
        )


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
