"""Standing in for the store of torchrun's agent, and keeping the ranks of two jobs apart."""

import collections
import contextlib
import functools
import multiprocessing
import os
import time
import urllib.parse
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import timedelta
from types import ModuleType
from typing import Any

from ddp_launcher.system import network
from ddp_launcher.system.private_names import require

_STORE_PARAMETERS = (
    "host_name",
    "port",
    "world_size",
    "is_master",
    "timeout",
    "wait_for_workers",
    "multi_tenant",
    "master_listen_fd",
    "use_libuv",
)


@dataclass(frozen=True)
class Place:
    """A rank's place in its job. The rank's child processes get a copy."""

    address: str
    port: int
    attempt: str  # an id that no other attempt on this port has
    rank: int
    world_size: int
    pid: int


class StoreHooks:
    def __init__(self, place: Place, on_joining: Callable[[], None] = lambda: None) -> None:
        self.place, self._on_joining = place, on_joining
        self._uses: collections.Counter[tuple[str, int]] = collections.Counter()
        self._groups: dict[int, tuple[int, int]] = {}  # by process id, since a forked child has its parent's too
        self.server: object = None

    @property
    def own_group(self) -> tuple[int, int] | None:
        """This process's rank in the last default group that it has formed itself, and that group's size."""
        return self._groups.get(os.getpid())

    @property
    def _is_rank(self) -> bool:
        return os.getpid() == self.place.pid

    def patch(self, dist: ModuleType) -> None:
        if dist.is_available():
            require("torch", dist.distributed_c10d, "rendezvous")
            self._share_one_store(dist.TCPStore)
            self._watch_rendezvous(dist)

    def _share_one_store(self, store_class: Any) -> None:
        """Every TCPStore on the job's port talks to one server, which rank 0 opens when it is first needed.

        Until then the port stays free for the script's own children.
        """
        construct, place = store_class.__init__, self.place

        def __init__(store: Any, *args: Any, **options: Any) -> None:
            options.update(zip(_STORE_PARAMETERS, args, strict=False))
            if options.get("port") == place.port and options.get("master_listen_fd") is None:
                if options.get("is_master") or (place.rank == 0 and self._is_rank):
                    self._serve(options["host_name"] if network.is_loopback(place.address) else place.address)
                    options["multi_tenant"] = True
                if not options.get("is_master"):
                    _wait_for_server(options["host_name"], place.port, options.get("timeout", timedelta(minutes=5)))
            construct(store, **options)
            if store.port != place.port and (options.get("world_size") or 0) > 1:
                self._refuse_other_job(store)

        store_class.__init__ = __init__

    def _serve(self, host: str) -> None:
        from ddp_launcher.compat.torch import tcp_store

        if self.server is None:
            with contextlib.suppress(OSError):  # a child process of the script already serves this port
                self.server = tcp_store.serve(self.place.port, loopback=network.is_loopback(host))

    def _refuse_other_job(self, store: Any) -> None:
        if store.compare_set("ddp_launcher/attempt", "", self.place.attempt).decode() != self.place.attempt:
            raise RuntimeError(
                f"The store on port {store.port} belongs to another job. Use the MASTER_PORT that the launcher has "
                "set, or name the port in hydra.job.env_set.MASTER_PORT, which makes the jobs take turns."
            )

    def _watch_rendezvous(self, dist: ModuleType) -> None:
        rendezvous = dist.distributed_c10d.rendezvous

        @functools.wraps(rendezvous)
        def watched(url: str, rank: int = -1, world_size: int = -1, **options: Any) -> Iterator[Any]:
            host, port, own_rank, size = _read_url(url, rank, world_size)
            self._note_joining(port, size)
            if self._is_fixed_by_script(url, host, port, size) and own_rank >= 0:
                # Parallel jobs would all use that address, so this group meets in the job's own store.
                if own_rank == 0 and self.place.world_size == 1:
                    self._serve(self.place.address)
                timeout = options.get("timeout", dist.default_pg_timeout)
                store = dist.TCPStore(self.place.address, self.place.port, timeout=timeout)
                store = dist.PrefixStore(f"port{port}", store)
            else:
                store, own_rank, size = next(rendezvous(url, rank, world_size, **options))
            self._groups[os.getpid()] = own_rank, size
            # The server outlives a group, and torch would read the last group's keys when it forms the next.
            key = (url if port is None else "", port or 0)
            uses, self._uses[key] = self._uses[key], self._uses[key] + 1
            yield dist.PrefixStore(f"group{uses}", store) if uses else store, own_rank, size

        dist.distributed_c10d.rendezvous = watched

    def _note_joining(self, port: int | None, size: int) -> None:
        if self._is_rank and size == self.place.world_size:
            self._on_joining()
        elif not self._is_rank and port == self.place.port and 0 < size <= _number(os.environ.get("LOCAL_RANK")):
            raise RuntimeError(
                f"This rank starts ranks of its own, but they take WORLD_SIZE={size} from it, and would each train "
                "alone. Let the launcher start them, with hydra.launcher.nproc_per_node."
            )

    def _is_fixed_by_script(self, url: str, host: str | None, port: int | None, size: int) -> bool:
        """Whether the script has chosen its own address for a group that has only this job's processes."""
        if port == self.place.port or size < 1 or not (port or url.startswith("file://")):
            return False
        if self._is_rank and size == self.place.world_size:
            return True
        has_spawned = not self._is_rank or bool(multiprocessing.active_children())
        return self.place.world_size == 1 and has_spawned and (host is None or network.is_this_machine(host))


def _read_url(url: str, rank: int, world_size: int) -> tuple[str | None, int | None, int, int]:
    """Host, port, rank and world size, as torch will take them. A number that is missing is -1."""
    parts = urllib.parse.urlparse(url)
    given = {name.upper(): value for name, value in urllib.parse.parse_qsl(parts.query)}
    host, port = (parts.hostname, parts.port) if parts.scheme == "tcp" else (None, None)
    if parts.scheme == "env":
        given = {name: os.environ.get(name, "") for name in ("RANK", "WORLD_SIZE")} | given
        host, port = os.environ.get("MASTER_ADDR"), max(0, _number(os.environ.get("MASTER_PORT"))) or None
    rank = rank if rank >= 0 else _number(given.get("RANK"))
    return host, port, rank, world_size if world_size >= 0 else _number(given.get("WORLD_SIZE"))


def _number(text: str | None) -> int:
    return int(text) if text and text.strip().isdecimal() else -1


def _wait_for_server(host: str, port: int, timeout: timedelta) -> None:
    """torch's client backs off for half a second when it comes before the server."""
    start = time.monotonic()
    while network.own_address_towards(host, port) is None:
        waited = time.monotonic() - start
        if waited > timeout.total_seconds():
            raise TimeoutError(f"Rank 0 opened no store at {host}:{port} within {timeout.total_seconds():g} s")
        time.sleep(min(0.001 + waited / 20, 0.1))
