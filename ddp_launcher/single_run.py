"""`ddp_launcher.init()`: one run under an engine, with no sweep."""

import atexit
import itertools
import os
import socket
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from ddp_launcher.backends.peers.engines import Task, check_alone, detect_task, is_from_shell
from ddp_launcher.backends.peers.find_leader import Announcement, lead_or_follow
from ddp_launcher.backends.peers.plan import plan_for_task
from ddp_launcher.backends.peers.rendezvous import open_rendezvous
from ddp_launcher.compat.torch import tcp_store
from ddp_launcher.compat.torch.group import form_group
from ddp_launcher.errors import LauncherError
from ddp_launcher.rank import lease
from ddp_launcher.settings import parsers
from ddp_launcher.settings.schema import SweepSettings
from ddp_launcher.settings.variables import JOB_NUM
from ddp_launcher.system import network

_store: dist.Store | None = None
_formed = itertools.count()
# We keep gloo groups alive: a DDP model that holds the last reference to one can deadlock when it is freed.
_groups: list[object] = []
# But they must go before Python's teardown, where a gloo thread that asks for the GIL aborts the process.
atexit.register(_groups.clear)


def join(backend: str, timeout_s: float) -> tuple[int, int, int]:
    global _store
    task = detect_task(os.environ, is_from_shell())
    if dist.is_initialized():
        local_rank = int(os.environ.get("LOCAL_RANK", (task and task.local_rank) or 0))
        return dist.get_rank(), local_rank, dist.get_world_size()
    if _store is None and JOB_NUM not in os.environ:
        _store = _find_store(task, timeout_s)
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    local_rank = int(os.environ.get("LOCAL_RANK", 0))
    options: dict[str, Any] = {}
    if _store is not None:  # it outlives the group, so each group gets keys of its own
        options = {
            "store": dist.PrefixStore(f"init{next(_formed)}", _store),
            "rank": rank,
            "world_size": size,
        }
    form_group(backend, _own_device(local_rank), **options)
    if dist.get_backend() != "nccl":
        _groups.append(dist.group.WORLD)
    return rank, local_rank, size


def _own_device(local_rank: int) -> int | None:
    count = torch.cuda.device_count()
    if count == 0:
        return None
    device = lease.own_device or local_rank  # they differ in a sweep with devices_per_rank
    # With `srun --gpus-per-task`, a task sees its own devices only.
    return device if device < count else 0


def _find_store(task: Task | None, timeout_s: float) -> dist.Store:
    environ = os.environ
    if _has_torch_variables(task):
        store, _, _ = next(dist.rendezvous("env://", timeout=timedelta(seconds=timeout_s)))
        return dist.PrefixStore(environ.get("TORCHELASTIC_RESTART_COUNT", "0"), store)
    if task is None:
        check_alone(environ, "Set RANK, WORLD_SIZE, LOCAL_RANK, MASTER_ADDR and MASTER_PORT, or start it by torchrun.")
    if task is None or task.size == 1:
        host, store = network.LOOPBACK, tcp_store.serve(0, loopback=True)
    else:
        host, store = _meet(task, timeout_s)
    local_rank, local_size = _place_on_host(task, store) if task else (0, 1)
    environ.update(
        RANK=str(task.rank if task else 0),
        WORLD_SIZE=str(task.size if task else 1),
        LOCAL_RANK=str(local_rank),
        MASTER_ADDR=host,
        MASTER_PORT=str(store.port),
    )
    if local_size:
        environ["LOCAL_WORLD_SIZE"] = str(local_size)
    return store


def _place_on_host(task: Task, store: dist.Store) -> tuple[int, int | None]:
    """The local rank and size. Plain PMI gives neither, and every rank would take the first GPU."""
    if task.local_rank is not None:
        return task.local_rank, task.local_size
    host = socket.gethostname()
    store.set(f"host/{task.rank}", host)
    here = [rank for rank in range(task.size) if store.get(f"host/{rank}").decode() == host]
    return here.index(task.rank), len(here)


def _has_torch_variables(task: Task | None) -> bool:
    """Whether torchrun has set them, or a launcher such as deepspeed that runs inside the engine's task."""
    if not {"RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys():
        return False
    return (
        task is None
        or task.prefers_master_addr
        or task.engine == "torchrun"
        or int(os.environ["WORLD_SIZE"]) > task.size
    )


def _meet(task: Task, timeout_s: float) -> tuple[str, dist.TCPStore]:
    """Gives rank 0's host and store."""
    settings = SweepSettings(
        master_addr=os.environ.get("MASTER_ADDR") or None,
        master_port=_given_port(),
        rdzv_conf={"join_timeout": timeout_s},
    )
    rendezvous = open_rendezvous(plan_for_task(task, settings))
    try:
        host, store = lead_or_follow(rendezvous, _serve_store, _connect_to_store)
        store.set_timeout(timedelta(seconds=timeout_s))
        if task.rank == 0:
            addresses = _wait_for_ranks(store, task.size, str(rendezvous))
        else:
            addresses = [network.own_address_towards(host, store.port) or network.LOOPBACK]
            store.set(f"via/{task.rank}", host)
    finally:
        rendezvous.close()
    # On rank 0's machine we may have connected by loopback, although other ranks are on other machines.
    if not rendezvous.plan.one_machine:
        addresses = [address for address in addresses if not network.is_loopback(address)] or [socket.gethostname()]
    if interface := network.gloo_interface(addresses[0]):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    return host, store


def _serve_store(announcement: Announcement) -> tuple[str, dist.TCPStore]:
    store = tcp_store.serve(0, loopback=announcement.is_loopback)
    store.set(announcement.session, "open")
    announcement.post(store.port)
    return announcement.hosts[0], store


def _connect_to_store(host: str, port: int, session: str) -> tuple[str, dist.TCPStore] | None:
    store = tcp_store.connect(host, port)
    return (host, store) if store and store.check([session]) else None


def _wait_for_ranks(store: dist.Store, size: int, place: str) -> list[str]:
    """Gives the addresses at which the other ranks have reached rank 0."""
    keys = [f"via/{rank}" for rank in range(1, size)]
    try:
        store.wait(keys)
    except RuntimeError:
        missing = ", ".join(key.removeprefix("via/") for key in keys if not store.check([key]))
        raise LauncherError(f"These ranks did not come to {place} in time: {missing}.") from None
    return [store.get(key).decode() for key in keys]


def _given_port() -> int | None:
    text = os.environ.get("MASTER_PORT")
    return parsers.PORT.check("MASTER_PORT", text) if text else None
