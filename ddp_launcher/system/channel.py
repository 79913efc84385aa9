"""A connection between two of our processes on one machine."""

import contextlib
import socket
import threading
from collections.abc import Iterator
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING, Any, Generic, TypeVar, cast

if TYPE_CHECKING:
    import typing_extensions

    Sent = typing_extensions.TypeVar("Sent", default=Any)
    Received = typing_extensions.TypeVar("Received", default=Any)
else:
    Sent, Received = TypeVar("Sent"), TypeVar("Received")


class Channel(Generic[Sent, Received]):
    """One end of a link, typed with the messages that it sends and those that it receives. Any thread may send.

    A peer that is gone is no error: the reader sees the end of the stream, and acts on it.
    """

    def __init__(self, fd: int) -> None:
        self.connection = Connection(fd)
        self._sending = threading.Lock()

    @classmethod
    def pair(cls) -> tuple["Channel[Sent, Received]", "Channel[Received, Sent]"]:
        ours, theirs = socket.socketpair()
        # A script may have called socket.setdefaulttimeout, which makes new sockets non-blocking.
        ours.setblocking(True)
        theirs.setblocking(True)
        return Channel(ours.detach()), Channel(theirs.detach())

    def fileno(self) -> int:
        return self.connection.fileno()

    def send(self, message: Sent) -> None:
        with self._sending, contextlib.suppress(OSError):
            self.connection.send(message)

    def receive(self) -> Received | None:
        """The next message, or None at the end."""
        try:
            return cast(Received, self.connection.recv())
        except (EOFError, OSError):
            return None

    def __iter__(self) -> Iterator[Received]:
        while (message := self.receive()) is not None:
            yield message

    def send_channel(self, channel: "Channel[Any, Any]") -> None:
        try:
            with self._socket() as own:
                socket.send_fds(own, [b"."], [channel.fileno()])
        except OSError:
            self.hang_up()  # or a peer that lives would wait for it, and we for the answer

    def receive_channel(self) -> "Channel[Any, Any]":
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
