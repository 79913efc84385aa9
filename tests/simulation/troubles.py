"""What strikes a running sweep from outside."""

import signal

from ddp_launcher.coordinator import inputs
from ddp_launcher.lifecycle import StopReason
from ddp_launcher.protocol import node as m
from simulation.node import Node, draw_machine

NODE_TROUBLES = ("node cut off", "node stalled", "node evicted", "node shut down", "node out of memory")
TROUBLES = (
    *NODE_TROUBLES,
    "node joins",
    "job cancelled",
    "sweep cancelled",
    "sweep halted",
    "resized",
    "stacks asked for",
    "Ctrl-C",
    "allocation ends",
    "step signalled",
    "rank signalled",
    "SIGUSR1 forwarded",
    "launcher killed",
)
_LIKELY_TROUBLES = (*TROUBLES, "resized", "job cancelled", "rank signalled", "rank signalled", "launcher killed")


def strike(launcher):  # noqa: C901  # one short case for each trouble
    if launcher.has_ended:
        return
    world, sweep, grace_s = launcher.world, launcher.sweep, launcher.settings.grace_s
    trouble = world.pick(*_LIKELY_TROUBLES)
    world.trace(sweep.name, trouble.upper())
    nodes = [node for node in launcher.nodes if not (node.is_lost or node.is_closed)]
    workers = [worker for node in nodes for worker in node.workers.values() if worker.stopping]

    def stop(reason, grace_s, delay_s=0.0):
        world.after(delay_s, launcher.post, inputs.StopSweep(m.Stop(reason, grace_s), trouble))

    match trouble:
        case _ if trouble in NODE_TROUBLES and nodes and sweep.is_cluster:
            world.pick(*nodes).go_away(trouble)
        case "node joins" if sweep.is_cluster and not sweep.has_engine:
            sweep.machines.append(machine := draw_machine(world, f"late{next(world.ids)}"))
            Node(launcher, machine, machine.info)
        case "job cancelled":
            launcher.post(inputs.CancelJob(world.random.randrange(len(sweep.configs))))
        case "sweep cancelled":
            stop(StopReason.CANCEL, grace_s)
        case "resized":
            launcher.post(inputs.Resize(world.pick(1, 1, 1, 2, 3, None)))
        case "stacks asked for":
            launcher.post(inputs.TakeStacks(world.random.randrange(len(sweep.configs))))
        case "sweep halted":
            launcher.post(inputs.Halt())
        case "Ctrl-C":
            stop(StopReason.INTERRUPT, grace_s)
            if world.chance(0.3):
                stop(StopReason.INTERRUPT, 0, delay_s=0.3)
        case "allocation ends":
            stop(StopReason.ALLOCATION_END, 3)
        case "step signalled":
            stop(StopReason.INTERRUPT, grace_s, delay_s=world.up_to(0.05))
            for worker in workers:
                worker.truth.facts.add("signalled")
                worker.get_signal_with_all_ranks(signal.SIGTERM)
        case "rank signalled" if workers:
            rank = world.pick(*world.pick(*workers).ranks.values())
            rank.get_signal_from_outside(world.pick(signal.SIGTERM, signal.SIGINT, signal.SIGUSR1))
        case "SIGUSR1 forwarded":
            launcher.post(inputs.ForwardSignal(signal.SIGUSR1))
        case "launcher killed":
            launcher.kill()
        case _:
            return
    world.seen.add(trouble)
