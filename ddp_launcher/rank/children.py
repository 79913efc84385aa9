"""Passing a rank's hooks on to the interpreters that `multiprocessing` starts. Forked children have them already."""

import pickle
import socket
import sys
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from ddp_launcher.compat.child_processes import send_to_new_interpreters
from ddp_launcher.compat.import_hook import after_import
from ddp_launcher.compat.torch.store_hooks import Place, StoreHooks
from ddp_launcher.program.sources import CapturedSources
from ddp_launcher.protocol.metrics import CollectionPlan
from ddp_launcher.protocol.program import Sources


@dataclass(frozen=True)
class WayToRank:
    """What a spawned worker needs for `log_metrics`."""

    rank_socket: socket.socket  # a worker connects by sending one end of a new socket pair over it
    plan: CollectionPlan
    may_prune: bool  # whether collected values may go to the pruner


@dataclass
class Inheritance:
    stores: StoreHooks
    sources: Sources
    install_collectors: Callable[[], None] | None = None
    way_to_rank: WayToRank | None = None  # set once the rank of a one-rank job starts a process

    def pass_on(self) -> None:
        global current
        after_import("multiprocessing.spawn", self._patch)
        current = self

    def _patch(self, spawn: ModuleType) -> None:
        send_to_new_interpreters(spawn, _TakenWhenUnpickled(self))


current: Inheritance | None = None  # in a rank and in its children


def take(
    place: Place,
    sources: Sources,
    install_collectors: Callable[[], None] | None,
    plan: tuple[CollectionPlan, bool] | None,
    rank_socket: socket.socket | None,
) -> None:
    """Runs in a new interpreter."""
    sys.meta_path.insert(0, finder := CapturedSources(sources))
    finder.serve_main_script()
    stores = StoreHooks(place)
    after_import("torch.distributed", stores.patch)
    way = WayToRank(rank_socket, *plan) if rank_socket and plan else None
    Inheritance(stores, sources, install_collectors, way).pass_on()
    if way:
        way.rank_socket.set_inheritable(False)
        way.rank_socket.setblocking(True)
        if install_collectors:
            install_collectors()


@dataclass(frozen=True)
class _TakenWhenUnpickled:
    """A child unpickles this first of all, before it has its parent's sys.path and before it imports the script.

    So our own classes are pickled apart, and unpickled once the path is set. `multiprocessing` passes the socket on.
    """

    inheritance: Inheritance

    def __reduce__(self) -> tuple[Any, ...]:
        code = "import pickle, sys; sys.path[:] = path; take, *arguments = pickle.loads(call); take(*arguments, way)"
        given, way = self.inheritance, self.inheritance.way_to_rank
        plan = way and (way.plan, way.may_prune)
        call = pickle.dumps((take, given.stores.place, given.sources, given.install_collectors, plan))
        return exec, (code, {"path": sys.path, "call": call, "way": way and way.rank_socket})
