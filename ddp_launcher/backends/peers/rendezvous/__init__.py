"""Places where the leader posts its address and the others look for it.

torch's dynamic rendezvous is not used: it unpickles whatever its unauthenticated store holds.
The posted address is JSON, and a launcher trusts the server there only after that has proved the key.
"""

from ddp_launcher.backends.peers.plan import Plan
from ddp_launcher.backends.peers.rendezvous.base import Rendezvous
from ddp_launcher.backends.peers.rendezvous.etcd import EtcdRendezvous
from ddp_launcher.backends.peers.rendezvous.file import FileRendezvous
from ddp_launcher.backends.peers.rendezvous.pmi import PmiRendezvous
from ddp_launcher.backends.peers.rendezvous.store import C10dRendezvous, EngineRendezvous, StaticRendezvous

__all__ = ["Rendezvous", "open_rendezvous"]

_BACKENDS: dict[str, type[Rendezvous]] = {
    "static": StaticRendezvous,
    "c10d": C10dRendezvous,
    "engine": EngineRendezvous,
    "etcd": EtcdRendezvous,
    "pmi": PmiRendezvous,
    "file": FileRendezvous,
}


def open_rendezvous(plan: Plan) -> Rendezvous:
    return _BACKENDS[plan.rendezvous](plan)
