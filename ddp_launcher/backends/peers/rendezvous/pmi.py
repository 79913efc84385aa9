"""A rendezvous backend in the key-value space that MPICH, Intel MPI, Flux and others offer on PMI_FD."""

import socket

from ddp_launcher.backends.peers.plan import Plan
from ddp_launcher.backends.peers.rendezvous.base import Rendezvous
from ddp_launcher.errors import LauncherError


class PmiRendezvous(Rendezvous):
    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        self._address: str | None = None

    def post(self, address: str) -> None:
        self._exchange(address)

    def look(self) -> str | None:
        self._address = self._address or self._exchange(None)
        return self._address

    def close(self) -> None:
        """`_exchange` leaves nothing open."""

    def leader_hosts(self) -> list[str]:
        return [self.plan.host] if self.plan.host else super().leader_hosts()

    def _exchange(self, address: str | None) -> str:
        assert self.plan.task and self.plan.task.pmi_fd is not None
        try:
            connection = socket.fromfd(self.plan.task.pmi_fd, socket.AF_UNIX, socket.SOCK_STREAM)
            with connection, connection.makefile("rw", encoding="ascii") as stream:
                connection.settimeout(self.plan.join_timeout_s)

                def ask(request: str) -> dict[str, str]:
                    stream.write(f"cmd={request}\n")
                    stream.flush()
                    return dict(word.partition("=")[::2] for word in stream.readline().split())

                ask("init pmi_version=1 pmi_subversion=1")
                entry = f"kvsname={ask('get_my_kvsname')['kvsname']} key={self.name}"
                if address:
                    ask(f"put {entry} value={address.encode().hex()}")
                ask("barrier_in")
                value = ask(f"get {entry}")["value"]
                ask("finalize")  # or mpirun takes our exit for a crash
                return bytes.fromhex(value).decode()
        except TimeoutError:
            raise LauncherError(
                f"Not all {self.plan.most} tasks came to {self} within {self.plan.join_timeout_s:g} s."
            ) from None
        except (OSError, KeyError, ValueError) as error:
            raise LauncherError(
                f"Cannot use {self} ({error!r}). It serves one program for each task, which must inherit it. "
                "To meet elsewhere, set hydra.launcher.rdzv_backend=c10d and rdzv_endpoint to the host of task 0."
            ) from None

    def __str__(self) -> str:
        return "the engine's PMI_FD"
