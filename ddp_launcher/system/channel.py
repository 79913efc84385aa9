"""A connection between two of our processes on one machine."""

import contextlib
import socket
import threading
from collections.abc import Iterator
from multiprocessing.connection import Connection
from typing import Any


class Channel:
    """Any thread may send. A peer that is gone is no error: the reader sees the end, and acts on it."""

    def __init__(self, fd: int) -> None:
        self.connection = Connection(fd)
        self._sending = threading.Lock()

    @classmethod
    def pair(cls) -> tuple["Channel", "Channel"]:
        ours, theirs = socket.socketpair()
        # A script may have called socket.setdefaulttimeout, which makes new sockets non-blocking.
        ours.setblocking(True)
        theirs.setblocking(True)
        return cls(ours.detach()), cls(theirs.detach())

    def fileno(self) -> int:
        return self.connection.fileno()

    def send(self, message: object) -> None:
        with self._sending, contextlib.suppress(OSError):
            self.connection.send(message)

    def receive(self) -> Any:
        """The next message, or None at the end."""
        try:
            return self.connection.recv()
        except (EOFError, OSError):
            return None

    def __iter__(self) -> Iterator[Any]:
        return iter(self.receive, None)

    def send_channel(self, channel: "Channel") -> None:
        try:
            with self._socket() as own:
                socket.send_fds(own, [b"."], [channel.fileno()])
        except OSError:
            self.hang_up()  # or a peer that lives would wait for it, and we for the answer

    def receive_channel(self) -> "Channel":
        with self._socket() as own:
            return Channel(socket.recv_fds(own, 1, 1)[1][0])

    def hang_up(self) -> None:
        """End the peer's reading, even if other processes have inherited this end."""
        with contextlib.suppress(OSError), self._socket() as own:
            own.shutdown(socket.SHUT_WR)

    def close(self) -> None:
        with self._sending:
            self.connection.close()

    @contextlib.contextmanager
    def _socket(self) -> Iterator[socket.socket]:
        """Not a duplicate, which would fail when descriptors are short, and leave the peer waiting."""
        own = socket.socket(fileno=self.fileno())
        try:
            own.setblocking(True)
            yield own
        finally:
            own.detach()
