"""Rendezvous backends in a TCPStore."""

import contextlib
import secrets
import time

from torch.distributed import TCPStore

from ddp_launcher.backends.peers.plan import Plan
from ddp_launcher.backends.peers.rendezvous.base import Rendezvous
from ddp_launcher.compat.torch import tcp_store
from ddp_launcher.system import network


class EngineRendezvous(Rendezvous):
    """In a store that somebody else serves, such as an outer torchrun's agent."""

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        self._host = plan.host or network.LOOPBACK
        self._store: TCPStore | None = None
        self._posted = False

    def claim(self) -> bool:
        return self.plan.rank == 0 and self._connect()

    def _connect(self) -> bool:
        self._store = self._store or tcp_store.connect(self._host, self.plan.ports[0])
        return self._store is not None

    def post(self, address: str) -> None:
        assert self._store
        self._store.set(self.name, address)
        self._posted = True

    def look(self) -> str | None:
        for port in self.plan.ports:
            # A new connection each time: the server may be another sweep's, and about to close.
            with contextlib.suppress(RuntimeError):
                if (store := tcp_store.connect(self._host, port)) and store.check([self.name]):
                    return store.get(self.name).decode(errors="replace")
        return None

    def close(self) -> None:
        if self._store and self._posted:
            with contextlib.suppress(RuntimeError):
                self._store.delete_key(self.name)
                self._store.delete_key(self.name + "/leader")
        self._store = None


class StaticRendezvous(EngineRendezvous):
    """Served by rank 0, at the address that everybody was given."""

    def claim(self) -> bool:
        return self.plan.rank == 0 and self._serve()

    def _serve(self) -> bool:
        for port in self.plan.ports:
            try:
                self._store = tcp_store.serve(port, loopback=network.is_loopback(self._host))
            except OSError as error:
                self.obstacle = f"port {port} could not be opened ({error.strerror})"
            else:
                return True
        return False

    def gathered(self) -> None:
        # Free master_port for job 0, unless late nodes still need it to find the leader.
        if not self.plan.takes_late_nodes:
            self.close()

    def leader_hosts(self) -> list[str]:
        own = super().leader_hosts()
        return own if self.plan.local_addr or self.plan.one_machine else [self._host, *own]


class C10dRendezvous(StaticRendezvous):
    """Served by the first launcher to start on the endpoint's machine, which then leads."""

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        self._is_host = plan.conf["is_host"] if "is_host" in plan.conf else network.is_this_machine(self._host)
        self._token = secrets.token_hex(8)
        self._serves = False
        self._connected_at: float | None = None

    def claim(self) -> bool:
        if self._is_host and not self._store and self.plan.rank in (0, None):
            self._serves = self._serve()
        if not self._connect():
            return False
        assert self._store
        if self.plan.rank is not None:
            return self.plan.rank == 0
        # The launcher that serves the store leads. If it has not claimed this rdzv_id in 2 s, it runs another sweep.
        self._connected_at = self._connected_at or time.monotonic()
        if not self._serves and time.monotonic() < self._connected_at + 2:
            return False
        try:
            return self._store.compare_set(self.name + "/leader", "", self._token) == self._token.encode()
        except RuntimeError:
            self._store = self._connected_at = None
            return False

    def gathered(self) -> None:
        """The store stays open until the sweep ends, since late nodes and other sweeps may use it."""

    def leader_hosts(self) -> list[str]:
        return super().leader_hosts() if self._serves else Rendezvous.leader_hosts(self)
