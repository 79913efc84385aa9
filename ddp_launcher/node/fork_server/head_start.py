"""Under `hydra-ddp run`, a fork server that imports each library while the launcher's own pass imports it.

It starts before any job is known, on a guess at the jobs' environment. If the guess is wrong, it is thrown away.
"""

import glob
import os
import resource
import sys
from collections.abc import Mapping

from ddp_launcher.node import environment
from ddp_launcher.node.fork_server.client import ForkServer, ProcessSetup
from ddp_launcher.protocol.fork_server import Configure
from ddp_launcher.protocol.program import Libraries
from ddp_launcher.settings import variables
from ddp_launcher.system.process import IS_LINUX


class HeadStart:
    def __init__(self, launcher_environ: Mapping[str, str], set_before: dict[str, str], ranks: int | None) -> None:
        """`ranks` is how many will run at once, or None for as many as the machine holds."""
        inherited, cores = environment.inherit(launcher_environ), len(os.sched_getaffinity(0))
        gpus = variables.device_names(inherited.get("CUDA_VISIBLE_DEVICES", ",".join(glob.glob("/dev/nvidia[0-9]*"))))
        environ = environment.shared_environment(inherited, {}, threads=max(1, cores // (ranks or len(gpus) or cores)))
        open_files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        configure = Configure(environment.per_rank_names(inherited), open_files, set_before)
        self._setup = ProcessSetup(environ, list(sys.path), os.getcwd(), configure)
        self._fork_server: ForkServer | None = ForkServer(self._setup)
        self._names: set[str] = set()
        self._has_late_imports = False

    def add(self, name: str) -> None:
        """Import a library that the script is about to import."""
        if self._fork_server and name not in self._names:
            self._names.add(name)
            self._fork_server.import_early(Libraries([name], [], frozenset(), frozenset()))

    def add_the_rest(self, libraries: Libraries) -> None:
        """Call this when the script has made its imports. The fork server goes on while Hydra composes."""
        if self._fork_server:
            self._has_late_imports = bool(libraries.late)
            self._fork_server.import_early(libraries)

    def take(self, setup: ProcessSetup, libraries: Libraries | None) -> ForkServer | None:
        """Hand the fork server over, if a new one with these arguments would end up the same. Otherwise end it."""
        if not (setup == self._setup and libraries and self._can_continue_with(libraries)):
            self.discard()
        fork_server, self._fork_server = self._fork_server, None
        return fork_server

    def discard(self) -> None:
        """End the fork server, unless it has been taken."""
        if self._fork_server:
            self._fork_server.close()
            self._fork_server = None

    def _can_continue_with(self, libraries: Libraries) -> bool:
        if self._has_late_imports and libraries.requested:  # those in `preload` have to come before the late imports
            return False
        return self._names & sys.modules.keys() <= set(libraries.modules) - libraries.excluded


def is_worth_it(environ: Mapping[str, str]) -> bool:
    """A head start needs a second core.

    srun and mpirun start several launchers on a host. Only one of them gets a fork server, and it is not yet chosen.
    """
    is_under_engine = environ.keys() & variables.ALIASES.keys() - {"PET_NODE_RANK"}
    return IS_LINUX and len(os.sched_getaffinity(0)) > 1 and not is_under_engine
