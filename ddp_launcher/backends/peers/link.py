"""A TCP connection between the leader and one follower, with authenticated messages and heartbeats."""

import contextlib
import itertools
import pickle
import queue
import secrets
import socket
import struct
from typing import Generic, TypeVar, cast

from ddp_launcher.backends.peers.key import TAG_BYTES, Key
from ddp_launcher.backends.peers.plan import Plan
from ddp_launcher.system.inbox import Inbox
from ddp_launcher.system.threads import start_thread

Sent = TypeVar("Sent")
Received = TypeVar("Received")

_LENGTH = struct.Struct("!Q")
_HEARTBEAT = b""


class LinkLost(Exception):
    """Its text completes a sentence about the other launcher."""


class WrongKey(LinkLost):
    pass


class Link(Generic[Sent, Received]):
    """Any thread may send, and one thread receives."""

    def __init__(self, connection: socket.socket, key: Key, session: str, plan: Plan, *, leads: bool) -> None:
        """Both sides prove the key to each other. If that fails, this closes the connection and raises LinkLost."""
        self._socket, self._key, self._plan = connection, key, plan
        connection.settimeout(plan.heartbeat_s)
        try:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._shake_hands(session, leads)
        except (OSError, LinkLost) as error:
            connection.close()
            raise error if isinstance(error, LinkLost) else LinkLost("has closed its connection") from None
        self._outbox: Inbox[bytes | None] = Inbox()
        self._writer = start_thread(self._write_outbox)

    def _shake_hands(self, session: str, leads: bool) -> None:
        # The session tells the leader from another server, at an address that every machine has.
        own = f"{session}/{secrets.token_hex(16)}"
        self._write(own.encode())
        other = self._read(len(own)).decode("latin-1")
        if not other.startswith(session):
            raise LinkLost("is no launcher of this sweep")
        # Each tag covers both random texts, the direction and a count, so a recorded message is valid nowhere else.
        self._sent = (f"{own}/{other}/{leads}/{count}" for count in itertools.count())
        self._received = (f"{other}/{own}/{not leads}/{count}" for count in itertools.count())
        self._write(self._key.seal(next(self._sent), b""))
        if self._key.open(next(self._received), self._read(TAG_BYTES)) is None:
            raise WrongKey("has another key")

    def send(self, message: Sent) -> None:
        """Never waits. A broken connection is no error here, since `receive` reports it."""
        self._outbox.put(pickle.dumps(message, pickle.HIGHEST_PROTOCOL))

    def receive(self) -> Received:
        """Raises LinkLost if the other side has gone, is silent for too long, or sends a forged message."""
        data: bytes | None = _HEARTBEAT
        while data == _HEARTBEAT:
            (length,) = _LENGTH.unpack(self._read(_LENGTH.size))
            data = self._key.open(next(self._received), self._read(length))
        if data is None:
            raise LinkLost("sent a message without this sweep's key")
        try:
            return cast(Received, pickle.loads(data))
        except Exception as error:
            raise LinkLost(f"sent an unreadable message, and may have another release installed ({error!r})") from None

    def close(self) -> None:
        """Sends what is left, for a second at most, and wakes the thread that receives."""
        self._outbox.put(None)
        self._writer.join(1)
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()

    def _write_outbox(self) -> None:
        with contextlib.suppress(OSError):
            while (data := self._next_to_send()) is not None:
                sealed = self._key.seal(next(self._sent), data)
                self._write(_LENGTH.pack(len(sealed)) + sealed)

    def _next_to_send(self) -> bytes | None:
        try:
            return self._outbox.get(timeout=self._plan.heartbeat_s)
        except queue.Empty:
            return _HEARTBEAT

    def _write(self, data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            with contextlib.suppress(TimeoutError):  # only the reading side decides that a launcher is lost
                rest = rest[self._socket.send(rest) :]

    def _read(self, count: int) -> bytes:
        data, timeouts = bytearray(), 0
        while len(data) < count:
            try:
                piece = self._socket.recv(min(count - len(data), 1 << 20))
            except TimeoutError:
                # Silence is counted in timeouts, since the clock runs on while a scheduler has suspended us all.
                timeouts += 1
                if timeouts * self._plan.heartbeat_s > self._plan.silence_s:
                    raise LinkLost(f"has not been heard for {self._plan.silence_s:g} s") from None
                continue
            except OSError:
                piece = b""
            if not piece:
                raise LinkLost("has closed its connection")
            data += piece
            timeouts = 0
        return bytes(data)
