"""What every rendezvous backend can do."""

import hashlib
from abc import ABC, abstractmethod

from ddp_launcher.backends.peers.plan import Plan
from ddp_launcher.system import network


class Rendezvous(ABC):
    """`claim` and `look` do not wait for other launchers; they are tried again until the deadline."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.name = "ddp-launcher-" + hashlib.sha256(plan.run_id.encode(errors="replace")).hexdigest()[:16]
        self.obstacle = "no leader was there"  # why the last try failed, for the error at the deadline

    def claim(self) -> bool:
        """Whether this launcher leads, and is ready to post."""
        return self.plan.rank == 0

    @abstractmethod
    def post(self, address: str) -> None:
        """Publish the leader's address."""

    @abstractmethod
    def look(self) -> str | None:
        """The leader's address, once it is posted."""

    def gathered(self) -> None:
        """Called when the leader has all the launchers that the sweep starts with."""
        self.close()

    @abstractmethod
    def close(self) -> None: ...

    def leader_hosts(self) -> list[str]:
        """What the leader posts as its addresses."""
        if self.plan.local_addr:
            return [self.plan.local_addr]
        return [network.LOOPBACK] if self.plan.one_machine else network.public_addresses()[:6]

    def __str__(self) -> str:
        first, *spare = self.plan.ports
        return f"{self.plan.host}:{first}" + (f" (or port {', '.join(map(str, spare))})" if spare else "")
