"""Each launcher's resources, grouped into nodes."""

import os
import re
import shlex
import socket
import sys
from collections.abc import Mapping, Sequence

from ddp_launcher.backends.peers.plan import Plan
from ddp_launcher.errors import LauncherError
from ddp_launcher.node.devices import choose_pool, identify
from ddp_launcher.node.joblib_backend import count_cores
from ddp_launcher.node.limits import tightest_limit
from ddp_launcher.protocol.node import NodeInfo
from ddp_launcher.protocol.peers import Member, ServeNode
from ddp_launcher.settings.schema import SweepSettings
from ddp_launcher.system.network import is_loopback

# Overrides that rightly differ between nodes.
_PER_NODE = re.compile(r"\+{0,2}hydra\.launcher\.(node_rank|local_addr|master_addr|rdzv_conf|devices)\b")


def describe_self(
    plan: Plan, settings: SweepSettings, environ: Mapping[str, str], options: Sequence[str] = ()
) -> Member:
    host = socket.gethostname()
    arguments = [argument for argument in (*options, *sys.argv[1:]) if not _PER_NODE.match(argument)]
    cores = count_cores()
    most_ranks, limit = tightest_limit(cores)
    devices = choose_pool(settings.devices, environ)
    return Member(
        host=host,
        rank=plan.rank,
        node=(plan.task.node or host) if plan.task else None,
        command=shlex.join([os.path.basename(sys.argv[0]), *arguments]),
        devices=devices,
        cards=identify(devices, environ) if plan.task and plan.most > 1 else {},
        chose_devices=settings.devices is not None,
        cpus=sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else [],
        cores=cores,
        most_ranks=most_ranks,
        limit=limit,
    )


def check_agreement(members: Sequence[Member]) -> None:
    leader = members[0]
    ranks: dict[int, Member] = {}
    for member in members:
        if member.command != leader.command:
            raise LauncherError(
                f"The nodes were started with different commands.\n"
                f"  {leader}: {leader.command}\n  {member}: {member.command}"
            )
        if member.rank is not None and (first := ranks.setdefault(member.rank, member)) is not member:
            raise LauncherError(f"{first.host} and {member.host} both have node_rank={member.rank}.")


def form_nodes(members: Sequence[Member]) -> dict[int, ServeNode]:
    """The members that serve a node, by their index in `members`, with the leader first.

    The first task on a host starts the ranks of all its tasks. So one fork server is enough, and a job of any size
    can be placed.
    """
    groups: dict[object, list[int]] = {}
    apart = _nodes_with_clashing_names(members)
    for index in sorted(range(len(members)), key=lambda index: members[index].rank or 0):
        node = members[index].node
        groups.setdefault(node if node and node not in apart else index, []).append(index)
    hosts = [members[group[0]].host for group in groups.values()]
    nodes = {}
    for number, group in enumerate(groups.values()):
        first, tasks = members[group[0]], [members[index] for index in group]
        cpus = frozenset(cpu for task in tasks for cpu in task.cpus)
        # A launcher on the leader's machine may have connected by loopback, which other machines cannot reach.
        address = members[0].address if is_loopback(first.address) else first.address
        info = NodeInfo(
            name=first.host if hosts.count(first.host) == 1 else f"{first.host}#{number}",
            devices=tuple(dict.fromkeys(device for task in tasks for device in task.devices)),
            cores=min(sum(task.cores for task in tasks), len(cpus)) if len(cpus) > len(first.cpus) else first.cores,
            tasks=len(tasks),
            address=address,
            chose_devices=first.chose_devices,
            most_ranks=first.most_ranks,
            limit=first.limit,
        )
        nodes[group[0]] = ServeNode(info, cpus)
    return nodes


def _nodes_with_clashing_names(members: Sequence[Member]) -> set[str | None]:
    """Nodes where one device name means different cards in two tasks. Each task there must start its own ranks."""
    card_by_name: dict[tuple[str | None, str], str] = {}
    return {
        member.node
        for member in members
        for name, card in member.cards.items()
        if card_by_name.setdefault((member.node, name), card) != card
    }


def take_cpus(served: ServeNode) -> None:
    """Open MPI pins each task to a core, and all the node's ranks would inherit this task's one core."""
    if served.info.tasks > 1 and served.cpus:
        os.sched_setaffinity(0, served.cpus)
