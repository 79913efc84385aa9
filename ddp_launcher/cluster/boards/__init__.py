"""Places where the leader posts its address and the others look for it.

torch's dynamic rendezvous is not used: it unpickles whatever its unauthenticated store holds.
A notice is JSON, and it leads nowhere unless its key fits.
"""

from ddp_launcher.cluster.boards.board import Board
from ddp_launcher.cluster.boards.etcd import EtcdBoard
from ddp_launcher.cluster.boards.file import FileBoard
from ddp_launcher.cluster.boards.pmi import PmiBoard
from ddp_launcher.cluster.boards.store import C10dBoard, EngineBoard, StaticBoard
from ddp_launcher.cluster.plan import Plan

__all__ = ["Board", "open_board"]

_BOARDS: dict[str, type[Board]] = {
    "static": StaticBoard,
    "c10d": C10dBoard,
    "engine": EngineBoard,
    "etcd": EtcdBoard,
    "pmi": PmiBoard,
    "file": FileBoard,
}


def open_board(plan: Plan) -> Board:
    return _BOARDS[plan.board](plan)
