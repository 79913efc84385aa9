"""An engine that grants resources on request, as Ray does, with the backend that asks it for them."""

from collections import Counter
from dataclasses import replace

from ddp_launcher.coordinator import inputs
from ddp_launcher.coordinator.grants import Grant, Shape
from ddp_launcher.coordinator.placement import Part
from simulation.node import Machine, Node

REVIEW_EVERY_S = 1.1


def shape_of(demand):
    return Shape(demand.nodes or 1, demand.nproc, demand.nproc * demand.devices_per_rank)


class Engine:
    def __init__(self, launcher, machines):
        self.launcher, self.world, self.machines = launcher, launcher.world, machines
        self.grants = []
        self._nodes = {}  # by machine
        self._missing = Counter()
        self._review()

    def _review(self):
        for position, machine in enumerate(self.machines):
            if machine.is_gone:  # the cluster grows back
                self.machines[position] = Machine(self.world, machine.info)
        wanted = [shape for shape in self._missing.elements() if self.world.chance(0.8)]
        self.launcher.post(inputs.ReviewGrants([grant for shape in wanted if (grant := self._grant(shape))]))

    def _grant(self, shape):
        taken = {(part.node, device) for grant in self.grants for part in grant.lease for device in part.devices}
        fitting = []
        for machine in self.machines:
            name = self._nodes[machine].info.name if machine in self._nodes else None
            free = [device for device in machine.info.devices if (name, device) not in taken]
            if len(free) >= shape.devices and len(fitting) < shape.nodes:
                fitting.append((machine, tuple(free[: shape.devices])))
        if len(fitting) < shape.nodes:
            self.world.seen.add("waits for a grant")
            return None
        lease = tuple(Part(self._node_on(machine).info.name, shape.ranks, devices) for machine, devices in fitting)
        self.grants.append(grant := Grant(shape, lease))
        return grant

    def _node_on(self, machine):
        if machine not in self._nodes:  # a name is never used twice
            info = replace(machine.info, name=f"{machine.info.name}#{next(self.world.ids)}", devices=())
            self._nodes[machine] = Node(self.launcher, machine, info)
        return self._nodes[machine]

    def on_reviewed(self, review):
        self._missing = review.missing
        for grant in review.spare:
            self.world.seen.add("grant given back")
            self.grants.remove(grant)
        in_use = {part.node for grant in self.grants for part in grant.lease}
        for machine, node in list(self._nodes.items()):
            if node.info.name not in review.nodes:
                machine.is_gone = True
            elif node.info.name not in in_use:
                assert not node.workers, "a grant was given back while a job ran in it"
                self.launcher.post(inputs.NodeDropped(node.info.name))
                self._nodes.pop(machine).close()
        if self.grants or not self.launcher.has_ended:  # so a grant that is never given back fails the schedule
            self.world.after(REVIEW_EVERY_S, self._review)
