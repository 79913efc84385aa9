"""What Linux knows about a TCP connection that another library owns."""

import ctypes
import socket
import struct
from dataclasses import dataclass

from ddp_launcher.system.process import IS_LINUX

# tcpi_unacked, tcpi_bytes_acked, tcpi_bytes_received and tcpi_notsent_bytes of `struct tcp_info` in linux/tcp.h.
_TCP_INFO = struct.Struct("=24xI92xQQ8xI")
_libc = ctypes.CDLL(None)


@dataclass(frozen=True)
class Traffic:
    moved_bytes: int  # sent and received so far
    is_sending: bool  # some bytes have not reached the other end yet


def traffic_of(fd: int) -> Traffic | None:
    """None if it is no TCP socket, or the system is not Linux."""
    info = _option(fd, socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size) if IS_LINUX else None
    if info is None:
        return None
    unacknowledged, sent, received, unsent = _TCP_INFO.unpack(info)
    return Traffic(sent + received, bool(unacknowledged or unsent))


def has_receive_timeout(fd: int) -> bool:
    return any(_option(fd, socket.SOL_SOCKET, socket.SO_RCVTIMEO, 16) or b"")


def shut_down(fd: int) -> None:
    _libc.shutdown(fd, socket.SHUT_RDWR)


def _option(fd: int, level: int, name: int, size: int) -> bytes | None:
    """A `socket` object for the descriptor would make it non-blocking, under `socket.setdefaulttimeout`."""
    value = ctypes.create_string_buffer(size)
    has_failed = _libc.getsockopt(fd, level, name, value, ctypes.byref(ctypes.c_uint32(size)))
    return None if has_failed else value.raw
