"""How this launcher meets the others: a pure function of its settings and environment."""

import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ddp_launcher.backends.peers.engines import Task, check_alone, detect_task
from ddp_launcher.errors import LauncherError
from ddp_launcher.settings.schema import SweepSettings
from ddp_launcher.settings.variables import JOB_NUM
from ddp_launcher.system.network import LOOPBACK, is_loopback

_DEFAULT_PORTS = {"static": 29500, "c10d": 29400, "etcd": 2379, "etcd-v2": 2379}  # torchrun's
_HOW_TO_JOIN = (
    "For one sweep, start one launcher on each node with hydra.launcher.nnodes, node_rank and master_addr (or "
    "PET_NNODES, PET_NODE_RANK and PET_MASTER_ADDR). For a sweep of its own, set hydra.launcher.standalone=true."
)


@dataclass(frozen=True)
class Plan:
    fewest: int = 1  # launchers, with the leader
    most: int = 1
    rank: int | None = 0  # None: launchers have no numbers, and the rendezvous picks the leader
    rendezvous: str = "static"  # or c10d, etcd, engine (its store), pmi, file
    host: str | None = None
    ports: tuple[int, ...] = ()
    run_id: str = "none"
    task: Task | None = None
    local_addr: str | None = None
    one_machine: bool = True
    conf: dict[str, Any] = field(default_factory=dict)

    @property
    def takes_late_nodes(self) -> bool:
        return self.fewest < self.most

    @property
    def join_timeout_s(self) -> float:
        return float(self.conf.get("join_timeout", self.conf.get("timeout", 600)))

    @property
    def last_call_s(self) -> float:
        return float(self.conf.get("last_call_timeout", 30))

    @property
    def heartbeat_s(self) -> float:
        return float(self.conf.get("keep_alive_interval", 5))

    @property
    def silence_s(self) -> float:
        """How long a launcher may go unheard before it counts as lost."""
        return self.heartbeat_s * max(2.0, float(self.conf.get("keep_alive_max_attempt", 3)))


def make_plan(settings: SweepSettings, environ: Mapping[str, str], from_shell: bool = False) -> Plan:
    # A sweep that one of our ranks starts works alone, whatever rank variables it has inherited.
    if JOB_NUM in environ:
        return Plan()
    task = detect_task(environ, from_shell)
    # Under an outer torchrun, PET_STANDALONE is torchrun's own setting.
    if settings.standalone and not (task and task.engine == "torchrun" and environ.get("PET_STANDALONE")):
        return Plan()
    if task and task.size > 1:
        return plan_for_task(task, settings)
    if task is None and settings.nnodes is None:
        check_alone(environ, _HOW_TO_JOIN)
    fewest, most = settings.nnodes or (1, 1)
    if most == 1:
        return Plan(task=task)
    backend = settings.rdzv_backend
    host, port = settings.rdzv_endpoint or (settings.master_addr, settings.master_port)
    if host is None and backend != "static":
        raise LauncherError(
            f"rdzv_backend={backend} needs an address. "
            "Set hydra.launcher.rdzv_endpoint or PET_RDZV_ENDPOINT to HOST:PORT."
        )
    rank = (settings.node_rank or 0) if backend == "static" else None
    if rank is not None and rank >= most:
        raise LauncherError(f"node_rank={rank} does not fit nnodes={most}. Use 0 to {most - 1}.")
    is_etcd = backend.startswith("etcd")
    return Plan(
        fewest=fewest,
        most=most,
        rank=rank,
        rendezvous="etcd" if is_etcd else backend,
        host=host or LOOPBACK,
        ports=(port or _DEFAULT_PORTS[backend],),
        run_id=settings.rdzv_id or "none",
        local_addr=settings.local_addr,
        one_machine=is_loopback(host or LOOPBACK) and not is_etcd,  # etcd may have a proxy on each node
        conf=settings.rdzv_conf or {},
    )


def plan_for_task(task: Task, settings: SweepSettings) -> Plan:
    """An engine has numbered its tasks already. All they lack is the address of the first."""
    one_machine = task.local_size == task.size
    backend = settings.rdzv_backend
    host, port = settings.rdzv_endpoint or (settings.master_addr, settings.master_port)
    if task.port:
        # An outer torchrun has used the same settings for its own rendezvous.
        rendezvous, host, port = "engine" if task.has_store else "static", task.first_host, task.port
    elif host and backend != "static":
        rendezvous, port = "c10d" if backend == "c10d" else "etcd", port or _DEFAULT_PORTS[backend]
    elif task.pmi_fd is not None and not (host and task.prefers_master_addr):
        rendezvous = "pmi"
    elif host := host or (LOOPBACK if one_machine else task.first_host):
        rendezvous = "static"
    elif task.run_id or settings.rdzv_id:
        rendezvous = "file"
    else:  # a file would not tell this run from another
        raise LauncherError(
            f"This process is task {task.rank} of {task.size} ({task.rank_variable}), and the environment does not "
            "say how to join the others. Name the host of task 0 in hydra.launcher.master_addr, or for "
            "ddp_launcher.init() in MASTER_ADDR. For a sweep in each task, set hydra.launcher.standalone=true."
        )
    ports: tuple[int, ...] = (port,) if port else ()
    if rendezvous == "static" and not task.port:  # master_port may be in use by another sweep's job
        ports += _ports_for(task.run_id)
    return Plan(
        fewest=task.size,
        most=task.size,
        rank=task.rank,
        rendezvous=rendezvous,
        host=host,
        ports=ports,
        run_id=f"{settings.rdzv_id or ''}/{task.run_id}",
        task=task,
        local_addr=settings.local_addr,
        one_machine=one_machine,
        conf=settings.rdzv_conf or {},
    )


def _ports_for(run_id: str) -> tuple[int, ...]:
    """A few ports that every task can compute. Rank 0 takes the first free one, and the others try them all."""
    first = 12000 + zlib.crc32(run_id.encode(errors="replace")) % 7000
    return tuple(range(first, first + 4))
