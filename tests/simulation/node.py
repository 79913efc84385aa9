"""A machine, and one launcher's node on it. Several sweeps may have nodes on one machine."""

import signal

from ddp_launcher.coordinator import inputs
from ddp_launcher.lifecycle import StopReason
from ddp_launcher.node.device_turns import DeviceTurns, Process
from ddp_launcher.protocol import node as m
from simulation.worker import Worker
from simulation.world import Wire

SILENCE_S = 15  # until the leader gives up a node that does not answer
ORPHANED_S = 90  # until that node gives up its leader, and kills its ranks


class Machine:
    def __init__(self, world, info):
        self.world, self.info, self.is_gone = world, info, False
        self.workers = []  # of all sweeps
        self.full_card = None  # every rank of a job that has it raises
        self.waiting = []  # the workers that wait for device locks
        self._names = {}

    # The namespace of the device locks.

    def hold(self, name):
        is_free, self._names[name] = name not in self._names, True
        return is_free

    def release(self, name):
        del self._names[name]

    def names(self):
        return self._names

    def on_locks_changed(self, worker):
        if worker in self.waiting:
            self.waiting.remove(worker)
        for other in self.waiting:
            self.world.after(self.world.up_to(0.1), other.try_to_lock)


def draw_machine(world, name):
    devices = tuple(map(str, range(world.pick(2, 2, 3))))
    return Machine(world, m.NodeInfo(name, devices, 4, 1, name, most_ranks=world.pick(3, 1000, 1000)))


class Node:
    def __init__(self, launcher, machine, info):
        self.launcher, self.world, self.machine, self.info = launcher, launcher.world, machine, info
        self.workers = {}
        self.is_cut = self.is_leaving = self.is_closed = self.is_lost = False
        self.turns = None
        if launcher.settings.lock_devices:
            process = Process(next(self.world.ids), uid=0)
            self.turns = DeviceTurns(machine, process, launcher.settings.jobs_per_device, lambda devices: set())
        self._up, self._down = Wire(self.world), Wire(self.world)
        launcher.nodes.append(self)
        launcher.post(inputs.NodeAdded(info, self._send))

    def _send(self, message):
        self.world.trace("  to", self.info.name, message)
        self._down.send(self._carry_out, message.attempt_id, message.command)

    def _carry_out(self, attempt_id, command):
        if self.is_cut:
            return
        if not isinstance(command, m.Prepare):
            for worker in list(self.workers.values()):
                if attempt_id in (worker.id, None):
                    worker.command(command)
        elif not self.is_leaving:
            self.workers[attempt_id] = worker = Worker(self, attempt_id, command)
            self.machine.workers.append(worker)

    def emit(self, attempt_id, event):
        if not self.is_cut:
            self._up.send(self.launcher.post, inputs.NodeEvent(self.info.name, m.FromNode(attempt_id, event)))

    def on_ended(self, worker):
        del self.workers[worker.id]
        self.machine.workers.remove(worker)

    def close(self):
        """Its process ends, and takes its ranks and its locks along."""
        self.is_cut = self.is_closed = True
        for worker in list(self.workers.values()):
            worker.end()

    def go_away(self, way):
        self.is_lost = self.machine.is_gone = True
        if way == "node out of memory":
            self.close()
            self.launcher.post(inputs.NodeLost(self.info.name, "ran out of memory", are_jobs_at_fault=True))
        elif way == "node cut off":
            self.is_cut = True
        elif way == "node stalled":  # and heard again too late
            self._up.free_at = self._down.free_at = max(self._up.free_at, self._down.free_at, self.world.now + 20)
        else:
            self.is_leaving = True
            for worker in list(self.workers.values()):
                if way == "node shut down" and worker.stopping:
                    worker.get_signal_with_all_ranks(signal.SIGTERM)
                self.world.after(self.world.up_to(0.02), self._stop_worker, worker)
        self.world.after(SILENCE_S, self.launcher.post, inputs.NodeLost(self.info.name, "has gone"))
        self.world.after(ORPHANED_S, self.close)

    def _stop_worker(self, worker):
        if not worker.is_over:
            worker.command(m.Stop(StopReason.INTERRUPT, 1))
