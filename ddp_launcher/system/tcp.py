"""Handling a TCP connection that another library owns.

A `socket` object for its descriptor would make it non-blocking, under `socket.setdefaulttimeout`.
"""

import ctypes
import socket

_TIMEVAL_BYTES = 16
_libc = ctypes.CDLL(None)


def has_receive_timeout(fd: int) -> bool:
    """False if it is no socket."""
    timeout, size = ctypes.create_string_buffer(_TIMEVAL_BYTES), ctypes.c_uint32(_TIMEVAL_BYTES)
    has_failed = _libc.getsockopt(fd, socket.SOL_SOCKET, socket.SO_RCVTIMEO, timeout, ctypes.byref(size))
    return not has_failed and any(timeout.raw)


def shut_down(fd: int) -> None:
    _libc.shutdown(fd, socket.SHUT_RDWR)
