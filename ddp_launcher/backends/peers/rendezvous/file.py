"""A rendezvous backend in the user's home folder, for Open MPI, which tells no task where rank 0 is."""

import contextlib
import os
from pathlib import Path

from ddp_launcher.backends.peers.plan import Plan
from ddp_launcher.backends.peers.rendezvous.base import Rendezvous
from ddp_launcher.errors import LauncherError
from ddp_launcher.system.files import write_atomically

_ADVICE = "without a shared, writable home folder, set master_addr to the host of rank 0"


class FileRendezvous(Rendezvous):
    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        self._path = Path.home() / ".cache" / "hydra-ddp-launcher" / self.name
        self.obstacle += f"; {_ADVICE}"

    def post(self, address: str) -> None:
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(self._path, address.encode())
        except OSError as error:
            raise LauncherError(f"Cannot write {self._path}: {error.strerror}; {_ADVICE}.") from None

    def look(self) -> str | None:
        with contextlib.suppress(OSError):
            # List the folder first: after a failed open, NFS would remember for a minute that the file is missing.
            if self.name in os.listdir(self._path.parent):
                return self._path.read_text()
        return None

    def close(self) -> None:
        if self.plan.rank == 0:
            with contextlib.suppress(OSError):
                self._path.unlink()

    def __str__(self) -> str:
        return str(self._path)
