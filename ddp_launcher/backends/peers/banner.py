"""The block that says what was detected. A plain run on one machine gets none."""

from collections.abc import Mapping

from ddp_launcher.backends.peers.engines import describe_allocation
from ddp_launcher.backends.peers.plan import Plan
from ddp_launcher.protocol.node import NodeInfo
from ddp_launcher.settings.schema import Given

_NODES_SHOWN = 4


def describe_cluster(
    plan: Plan, nodes: list[NodeInfo], sources: Mapping[str, Given], environ: Mapping[str, str]
) -> str | None:
    allocation, task = describe_allocation(environ), plan.task
    if not (task or allocation or plan.most > 1 or any(given.name.startswith("PET_") for given in sources.values())):
        return None
    if task:
        started = f"{task.size} task{'s' * (task.size > 1)} of {task.engine}" + (
            f" in {allocation}" if allocation else ""
        )
    elif plan.most > 1:
        started = f"one launcher for each node, by {plan.rendezvous} rendezvous"
    else:
        started = "one launcher on this machine" + (
            f", in {allocation} (srun or mpirun starts more)" if allocation else ""
        )
    # rdzv_conf may name credentials.
    rows = {
        name: f"{'...' if name == 'rdzv_conf' else given.value} (from {given.name})" for name, given in sources.items()
    }
    if task:
        rows.setdefault("nnodes", f"{len(nodes)} (from {task.engine})")
        rows.setdefault(
            "nproc_per_node", f"{'/'.join(dict.fromkeys(str(n.tasks) for n in nodes))} (from {task.engine})"
        )
    lines = [f"Detected {started}", *(f"  {name}: {text}" for name, text in rows.items())]
    lines += [
        f"  node {n.name} at {n.address}: {n.cores} cores, {len(n.devices)} devices" for n in nodes[:_NODES_SHOWN]
    ]
    if len(nodes) > _NODES_SHOWN:
        lines.append(f"  and {len(nodes) - _NODES_SHOWN} more nodes")
    return "\n".join(lines)
