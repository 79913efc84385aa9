"""Finding the leader, or becoming it. Sweeps and `ddp_launcher.init()` both start so."""

import json
import secrets
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass

from torch.distributed import TCPStore

from ddp_launcher.backends.peers.rendezvous import Rendezvous
from ddp_launcher.compat.torch import tcp_store
from ddp_launcher.errors import LauncherError
from ddp_launcher.system import network


@dataclass(frozen=True)
class Notice:
    hosts: list[str]
    port: int
    session: str


@dataclass(frozen=True)
class Meeting:
    """The leader's store, as its server or as a client."""

    store: TCPStore
    session: str
    leads: bool
    host: str

    def new_client(self) -> TCPStore:
        client = tcp_store.connect(network.LOOPBACK if self.leads else self.host, self.store.port)
        if client is None:
            raise LauncherError(f"The leader at {self.host}:{self.store.port} has gone.")
        return client


def meetings(rendezvous: Rendezvous) -> Iterator[Meeting]:
    """Yields whenever a leader is found, so that one which will not have us can be passed over."""
    plan = rendezvous.plan
    started = time.monotonic()
    while (waited := time.monotonic() - started) < plan.join_timeout_s:
        if rendezvous.claim():
            yield _lead(rendezvous)
        elif plan.rank != 0 and (notice := _read(rendezvous.look())) and (meeting := _follow(rendezvous, notice)):
            yield meeting
        time.sleep(min(0.02 + waited / 20, 0.5))
    raise LauncherError(f"Gave up on meeting at {rendezvous} after {plan.join_timeout_s:g} s: {rendezvous.obstacle}.")


def _lead(rendezvous: Rendezvous) -> Meeting:
    hosts = list(dict.fromkeys(rendezvous.leader_hosts()))
    store = tcp_store.serve(0, loopback=all(map(network.is_loopback, hosts)))
    session = secrets.token_hex(12)
    store.set(session, "open")
    rendezvous.post(json.dumps(asdict(Notice(hosts, store.port, session))))
    return Meeting(store, session, leads=True, host=hosts[0])


def _read(text: str | None) -> Notice | None:
    try:
        fields = json.loads(text or "")
        return Notice([str(host) for host in fields["hosts"]], int(fields["port"]), str(fields["session"]))
    except (ValueError, KeyError, TypeError):
        return None


def _follow(rendezvous: Rendezvous, notice: Notice) -> Meeting | None:
    for host in notice.hosts:
        # The session tells the leader from another server, at an address that every machine has.
        if (store := tcp_store.connect(host, notice.port)) and store.check([notice.session]):
            return Meeting(store, notice.session, leads=False, host=host)
    rendezvous.obstacle = f"the leader did not answer on port {notice.port} of {', '.join(notice.hosts)}"
    return None
