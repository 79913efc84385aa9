"""Finding the leader, or becoming it. Sweeps and `ddp_launcher.init()` both start this way."""

import json
import secrets
import time
from collections.abc import Callable
from typing import TypeVar

from ddp_launcher.backends.peers.rendezvous import Rendezvous
from ddp_launcher.errors import LauncherError
from ddp_launcher.system import network

Result = TypeVar("Result")


class Announcement:
    """The leader's addresses. `session` is a random text by which the others recognise the leader's server."""

    def __init__(self, rendezvous: Rendezvous) -> None:
        self._rendezvous = rendezvous
        self.hosts = list(dict.fromkeys(rendezvous.leader_hosts()))
        self.is_loopback = all(map(network.is_loopback, self.hosts))
        self.session = secrets.token_hex(12)

    def post(self, port: int) -> None:
        self._rendezvous.post(json.dumps({"hosts": self.hosts, "port": port, "session": self.session}))


def lead_or_follow(
    rendezvous: Rendezvous, lead: Callable[[Announcement], Result], follow: Callable[[str, int, str], Result | None]
) -> Result:
    """`lead` opens a server and posts its port. `follow` gets a host, port and session, and gives None to try on."""
    plan = rendezvous.plan
    started = time.monotonic()
    while (waited := time.monotonic() - started) < plan.join_timeout_s:
        if rendezvous.claim():
            return lead(Announcement(rendezvous))
        if plan.rank != 0 and (posted := _parse(rendezvous.look())):
            hosts, port, session = posted
            for host in hosts:
                if (result := follow(host, port, session)) is not None:
                    return result
            rendezvous.obstacle = (
                f"the leader did not answer on port {port} of {', '.join(hosts)}, or has started without this node"
            )
        time.sleep(min(0.02 + waited / 20, 0.5))
    raise LauncherError(f"Gave up on meeting at {rendezvous} after {plan.join_timeout_s:g} s: {rendezvous.obstacle}.")


def _parse(text: str | None) -> tuple[list[str], int, str] | None:
    try:
        fields = json.loads(text or "")
        return [str(host) for host in fields["hosts"]], int(fields["port"]), str(fields["session"])
    except (ValueError, KeyError, TypeError):
        return None
