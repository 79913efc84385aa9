"""torch's TCPStore, served from a socket of ours. Importing this module imports torch."""

from datetime import timedelta

import torch
from torch.distributed import TCPStore

from ddp_launcher.common import network

# The libuv server takes a listening socket only in later releases.
_LIBUV = torch.__version__ >= "2.7"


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
    try:
        return TCPStore(host, port, is_master=False, timeout=timedelta(seconds=10))
    except RuntimeError:
        return None
