"""Under `hydra-ddp run`, a fork server that imports each library while the launcher's own pass imports it.

It starts before any job is known, on a guess at their environment. If the guess is wrong, it is thrown away.
"""

import glob
import os
import resource
import sys
from collections.abc import Mapping
from dataclasses import replace

from ddp_launcher.node import environment
from ddp_launcher.node.fork_server.client import ForkServer
from ddp_launcher.protocol.fork_server import Preload
from ddp_launcher.protocol.program import Libraries
from ddp_launcher.settings import variables
from ddp_launcher.system.process import IS_LINUX


class HeadStart:
    def __init__(self, launcher_environ: Mapping[str, str], set_before: dict[str, str], ranks: int | None) -> None:
        """`ranks` is how many will run at once, or None for as many as the machine holds."""
        inherited = environment.inherit(launcher_environ)
        gpus = variables.device_names(inherited.get("CUDA_VISIBLE_DEVICES", ",".join(glob.glob("/dev/nvidia[0-9]*"))))
        threads = max(1, _count_cores() // (ranks or len(gpus) or _count_cores()))
        self._process = environment.shared_environment(inherited, {}, threads), list(sys.path), os.getcwd()
        libraries = Libraries([], [], frozenset(), frozenset(), set_before)
        open_files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self._orders = Preload(True, libraries, environment.per_rank_names(inherited), open_files, is_final=False)
        self._fork_server: ForkServer | None = ForkServer(*self._process)
        self._names: set[str] = set()
        self._has_late = False

    def add(self, name: str) -> None:
        """Import a library that the script is about to import."""
        if name not in self._names:
            self._names.add(name)
            self._import(replace(self._orders.libraries, modules=[name]))

    def add_the_rest(self, libraries: Libraries) -> None:
        """Call this when the script has made its imports. They go on while Hydra composes the settings."""
        self._has_late = bool(libraries.late)
        self._import(libraries)

    def take(self, orders: Preload, environ: dict[str, str], path: list[str], cwd: str) -> ForkServer | None:
        """Hand the fork server over, if a new one with these arguments would end up the same. Otherwise end it."""
        if not self._suits(orders, environ, path, cwd):
            self.discard()
        fork_server, self._fork_server = self._fork_server, None
        return fork_server

    def discard(self) -> None:
        """End the fork server, unless it has been taken."""
        if self._fork_server:
            self._fork_server.close()
            self._fork_server = None

    def _import(self, libraries: Libraries) -> None:
        if self._fork_server:
            self._fork_server.give_orders(replace(self._orders, libraries=libraries))

    def _suits(self, orders: Preload, *process: object) -> bool:
        if self._has_late and orders.libraries.requested:  # a new interpreter would import those first
            return False
        imported = self._names & sys.modules.keys()
        return (
            process == self._process
            and replace(orders, libraries=self._orders.libraries, is_final=False) == self._orders
            and orders.libraries.set_before == self._orders.libraries.set_before
            and imported <= set(orders.libraries.modules) - orders.libraries.excluded
        )


def is_worth_it(environ: Mapping[str, str]) -> bool:
    """Of an engine's tasks on a host, only one needs a fork server."""
    return IS_LINUX and _count_cores() > 1 and environ.keys().isdisjoint(variables.ALIASES.keys() - {"PET_NODE_RANK"})


def _count_cores() -> int:
    return len(os.sched_getaffinity(0))
