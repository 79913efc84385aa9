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
from ddp_launcher.backends.peers.meeting import Meeting, meetings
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
# A DDP model that holds the last reference to a gloo group can deadlock when it is freed.
_groups: list[object] = []
# Nor may they last into Python's teardown, where a gloo thread that asks for the GIL aborts the process.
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
        server = tcp_store.serve(0, loopback=True)
        meeting = Meeting(server, "", leads=True, host=network.LOOPBACK)
    else:
        meeting = _meet(task, timeout_s)
    local_rank, local_size = _place_on_host(task, meeting.store) if task else (0, 1)
    environ.update(
        RANK=str(task.rank if task else 0),
        WORLD_SIZE=str(task.size if task else 1),
        LOCAL_RANK=str(local_rank),
        MASTER_ADDR=meeting.host,
        MASTER_PORT=str(meeting.store.port),
    )
    if local_size:
        environ["LOCAL_WORLD_SIZE"] = str(local_size)
    return meeting.store


def _place_on_host(task: Task, store: dist.Store) -> tuple[int, int | None]:
    """The local rank and size. Plain PMI gives neither, and every rank would take the first GPU."""
    if task.local_rank is not None:
        return task.local_rank, task.local_size
    host = socket.gethostname()
    store.set(f"host/{task.rank}", host)
    here = [rank for rank in range(task.size) if store.get(f"host/{rank}").decode() == host]
    return here.index(task.rank), len(here)


def _has_torch_variables(task: Task | None) -> bool:
    """From torchrun, or from a launcher such as deepspeed that runs inside the engine's task."""
    if not {"RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys():
        return False
    return task is None or task.defers or task.engine == "torchrun" or int(os.environ["WORLD_SIZE"]) > task.size


def _meet(task: Task, timeout_s: float) -> Meeting:
    settings = SweepSettings(
        master_addr=os.environ.get("MASTER_ADDR") or None,
        master_port=_given_port(),
        rdzv_conf={"join_timeout": timeout_s},
    )
    rendezvous = open_rendezvous(plan_for_task(task, settings))
    try:
        meeting = next(meetings(rendezvous))
        store = meeting.store
        store.set_timeout(timedelta(seconds=timeout_s))
        if meeting.leads:
            addresses = _wait_for_ranks(meeting, task.size, str(rendezvous))
        else:
            addresses = [network.own_address_towards(meeting.host, store.port) or network.LOOPBACK]
            store.set(f"via/{task.rank}", meeting.host)
    finally:
        rendezvous.close()
    # Beside rank 0, we may have come by loopback while other ranks are on other machines.
    if not rendezvous.plan.one_machine:
        addresses = [address for address in addresses if not network.is_loopback(address)] or [socket.gethostname()]
    if interface := network.gloo_interface(addresses[0]):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    return meeting


def _wait_for_ranks(meeting: Meeting, size: int, place: str) -> list[str]:
    """Gives the addresses by which they came."""
    keys = [f"via/{rank}" for rank in range(1, size)]
    try:
        meeting.store.wait(keys)
    except RuntimeError:
        missing = ", ".join(key.removeprefix("via/") for key in keys if not meeting.store.check([key]))
        raise LauncherError(f"These ranks did not come to {place} in time: {missing}.") from None
    return [meeting.store.get(key).decode() for key in keys]


def _given_port() -> int | None:
    text = os.environ.get("MASTER_PORT")
    return parsers.PORT.check("MASTER_PORT", text) if text else None
