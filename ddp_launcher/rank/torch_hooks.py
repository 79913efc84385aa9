"""What a rank changes in torch.distributed, to stand in for torchrun's agent.

torch's private names `_new_process_group_helper` and `distributed_c10d.rendezvous` are used here alone.
"""

import collections
import contextlib
import functools
import os
import time
from collections.abc import Callable, Iterator
from datetime import timedelta
from types import ModuleType
from typing import Any

from ddp_launcher.protocol import Assignment
from ddp_launcher.rank import lease
from ddp_launcher.system import network
from ddp_launcher.system.import_hook import after_import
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


class TorchHooks:
    def __init__(self, assignment: Assignment, on_joining: Callable[[], None]) -> None:
        self._assignment = assignment
        self._on_joining = on_joining
        self._pid = os.getpid()
        self._server: object = None
        self._groups: list[object] = []
        self._uses: collections.Counter[tuple[str, int]] = collections.Counter()
        self.formed_group = False

    @property
    def serves_peers(self) -> bool:
        return self._server is not None and self._assignment.world_size > 1

    def install(self) -> None:
        after_import("torch.distributed", self._patch)

    def form_group(self) -> None:
        from ddp_launcher.torch_adapter.group import form_group

        form_group(self._assignment.job.backend, lease.own_device)

    def leave_group(self) -> None:
        """The group that we formed. NCCL wants every rank to do this."""
        if self._assignment.job.init_process_group:
            import torch.distributed as dist

            if dist.is_initialized():
                dist.destroy_process_group()

    def _patch(self, dist: ModuleType) -> None:
        if dist.is_available():
            require("torch", dist.distributed_c10d, "rendezvous", "_new_process_group_helper")
            self._share_one_store(dist.TCPStore)
            self._separate_successive_groups(dist)
            self._keep_groups(dist.distributed_c10d)

    def _share_one_store(self, store_class: Any) -> None:
        """Every TCPStore on the job's port talks to one server, which rank 0 opens when it is first needed.

        Until then the port stays free for the script's own children.
        """
        construct = store_class.__init__
        address, port = self._assignment.start.master_addr, self._assignment.start.master_port

        def __init__(store: object, *args: Any, **options: Any) -> None:
            options.update(zip(_STORE_PARAMETERS, args, strict=False))
            if options.get("port") == port and options.get("master_listen_fd") is None:
                if options.get("is_master") or (self._assignment.rank == 0 and os.getpid() == self._pid):
                    self._serve(options["host_name"] if network.is_loopback(address) else address, port)
                    options["multi_tenant"] = True
                if not options.get("is_master"):
                    _wait_for_server(options["host_name"], port, options.get("timeout", timedelta(minutes=5)))
            construct(store, **options)

        store_class.__init__ = __init__

    def _serve(self, host: str, port: int) -> None:
        from ddp_launcher.torch_adapter import tcp_store

        if self._server is None:
            with contextlib.suppress(OSError):  # a child of the script has opened it
                self._server = tcp_store.serve(port, loopback=network.is_loopback(host))

    def _separate_successive_groups(self, dist: ModuleType) -> None:
        """The server outlives a group, and torch would read the last group's keys when it forms the next."""
        rendezvous = dist.distributed_c10d.rendezvous

        @functools.wraps(rendezvous)
        def separated(url: str, rank: int = -1, world_size: int = -1, **options: Any) -> Iterator[Any]:
            size = world_size if world_size > 0 else os.environ.get("WORLD_SIZE")
            if str(size) == str(self._assignment.world_size):
                self._on_joining()
            for store, *place in rendezvous(url, rank, world_size, **options):
                server = (url, getattr(store, "port", 0))
                uses = self._uses[server]
                self._uses[server] += 1
                yield (dist.PrefixStore(f"group{uses}", store) if uses else store, *place)

        dist.distributed_c10d.rendezvous = separated

    def _keep_groups(self, c10d: Any) -> None:
        """A DDP model that holds the last reference to a gloo group can deadlock when it is freed."""
        create = c10d._new_process_group_helper

        @functools.wraps(create)
        def keeping(*args: Any, **kwargs: Any) -> Any:
            created = create(*args, **kwargs)
            self.formed_group = True
            if "nccl" not in args[3:4]:  # the backend; one without gloo is safe to free, and holds GPU memory
                self._groups.append(created)
            return created

        c10d._new_process_group_helper = keeping


def _wait_for_server(host: str, port: int, timeout: timedelta) -> None:
    """torch's client backs off for half a second when it comes before the server."""
    start = time.monotonic()
    while network.own_address_towards(host, port) is None:
        waited = time.monotonic() - start
        if waited > timeout.total_seconds():
            raise TimeoutError(f"Rank 0 opened no store at {host}:{port} within {timeout.total_seconds():g} s")
        time.sleep(min(0.001 + waited / 20, 0.1))
