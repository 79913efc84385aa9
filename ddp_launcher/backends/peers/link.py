"""Ordered, authenticated messages between the leader and one follower, through the leader's store."""

import contextlib
import logging
import pickle
import threading
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

from torch.distributed import TCPStore

from ddp_launcher.backends.peers.key import Key
from ddp_launcher.system import network

log = logging.getLogger(__name__)

_PIECE = 4 << 20  # the store refuses values over 8 MB
_MORE, _LAST = b"+", b"."
# Silence is noticed by heartbeats. A timeout in the store would only add torch's warnings.
_FOREVER = timedelta(days=20)


class Link:
    """It takes two clients, since one that waits for a key can do nothing else."""

    def __init__(self, writer: TCPStore, reader: TCPStore, key: Key, name: str, *, leads: bool) -> None:
        self._writer, self._reader, self._key = writer, reader, key
        self._outbox, self._inbox = (f"{name}/down", f"{name}/up") if leads else (f"{name}/up", f"{name}/down")
        self._sent = self._received = 0
        self._sending = threading.Lock()
        self._closed = False
        self._silent_s = 0.0
        reader.set_timeout(_FOREVER)

    def count_silence(self, waited_s: float) -> float:
        """Gives the total since the last message. Not by the clock, which runs on while a job is suspended."""
        self._silent_s += waited_s
        return self._silent_s

    def send(self, message: object) -> None:
        """None is a heartbeat. A store that is gone is no error here: the reading side reports it."""
        data = memoryview(pickle.dumps(message, pickle.HIGHEST_PROTOCOL))
        with self._sending, contextlib.suppress(RuntimeError):
            for start in range(0, len(data), _PIECE):
                place = f"{self._outbox}/{self._sent}"
                mark = _MORE if start + _PIECE < len(data) else _LAST
                self._writer.set(place, self._key.seal(place, mark + data[start : start + _PIECE]))  # type: ignore[arg-type]
                self._sent += 1

    def __iter__(self) -> Iterator[Any]:
        """Ends when the link is closed or the store is gone."""
        pieces = []
        while not self._closed:
            place = f"{self._inbox}/{self._received}"
            try:
                sealed = self._reader.get(place)
                self._reader.delete_key(place)
            except RuntimeError:
                return
            piece = self._key.open(place, sealed)
            if piece is None:
                if not self._closed:
                    log.warning("Dropped a message that did not carry this sweep's key.")
                continue
            self._received += 1
            self._silent_s = 0
            pieces.append(piece[1:])
            if piece[:1] == _LAST:
                message, pieces = pickle.loads(b"".join(pieces)), []
                if message is not None:
                    yield message

    def cut(self) -> None:
        """Wake the threads that wait for a store which does not answer."""
        self._closed = True
        network.hang_up(lambda _, other_port: other_port == self._reader.port)

    def close(self) -> None:
        """Wake the thread that reads."""
        self._closed = True
        with contextlib.suppress(RuntimeError):
            self._writer.set(f"{self._inbox}/{self._received}", "closed")
