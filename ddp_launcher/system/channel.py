"""A connection between two of our processes on one machine."""

import contextlib
import itertools
import pickle
import socket
import struct
import threading
from collections.abc import Iterator
from multiprocessing.connection import Connection
from typing import Any, Generic, TypeVar, cast

Sent = TypeVar("Sent")
Received = TypeVar("Received")

# Linux writes a piece of this size to a local socket whole or not at all. So a signal handler can neither put its own
# message into the middle of a piece, nor leave half a piece behind when it raises.
_PIECE_BYTES = 16_000
_PIECE_HEADER = struct.Struct("Q?")  # the message's number, and whether this is its last piece


class Channel(Generic[Sent, Received]):
    """One end of a link, typed with the messages that it sends and those that it receives.

    Any thread or signal handler may send. A peer that is gone is no error: the reader sees the end of the stream.
    """

    def __init__(self, fd: int) -> None:
        self._connection = Connection(fd)
        self._sending = threading.RLock()
        self._numbers = itertools.count()
        self._unfinished: dict[int, bytearray] = {}  # by message number

    @classmethod
    def pair(cls) -> tuple["Channel[Sent, Received]", "Channel[Received, Sent]"]:
        ours, theirs = socket.socketpair()
        # A script may have called socket.setdefaulttimeout, which makes new sockets non-blocking.
        ours.setblocking(True)
        theirs.setblocking(True)
        return Channel(ours.detach()), Channel(theirs.detach())

    def fileno(self) -> int:
        return self._connection.fileno()

    def send(self, message: Sent) -> None:
        number, data = next(self._numbers), pickle.dumps(message)
        with self._sending, contextlib.suppress(OSError):
            for start in range(0, len(data), _PIECE_BYTES):
                end = start + _PIECE_BYTES
                self._connection.send_bytes(_PIECE_HEADER.pack(number, end >= len(data)) + data[start:end])

    def receive(self) -> Received | None:
        """The next message, or None at the end."""
        try:
            while True:
                piece = self._connection.recv_bytes()
                number, is_last = _PIECE_HEADER.unpack_from(piece)
                self._unfinished.setdefault(number, bytearray()).extend(piece[_PIECE_HEADER.size :])
                if is_last:
                    return cast(Received, pickle.loads(self._unfinished.pop(number)))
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
            self.hang_up()  # otherwise the peer would wait for the channel, and we for its answer

    def receive_channel(self) -> "Channel[Any, Any]":
        with self._socket() as own:
            return Channel(socket.recv_fds(own, 1, 1)[1][0])

    def hang_up(self) -> None:
        """End the peer's reading, even if other processes have inherited this end."""
        with contextlib.suppress(OSError), self._socket() as own:
            own.shutdown(socket.SHUT_WR)

    def close(self) -> None:
        with self._sending:
            self._connection.close()

    @contextlib.contextmanager
    def _socket(self) -> Iterator[socket.socket]:
        """Borrows our descriptor. Duplicating it would fail at the limit of open files, and leave the peer waiting."""
        own = socket.socket(fileno=self.fileno())
        try:
            own.setblocking(True)
            yield own
        finally:
            own.detach()
