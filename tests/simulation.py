"""Fake nodes and a fake clock around the real coordinator. Everything follows from one seed."""

import heapq
import itertools
import random
import signal
from collections import Counter, defaultdict

from ddp_launcher.coordinator import events
from ddp_launcher.coordinator.coordinator import Coordinator
from ddp_launcher.coordinator.job import Job
from ddp_launcher.coordinator.placement import Demand, Placer
from ddp_launcher.lifecycle import StopReason
from ddp_launcher.protocol import node as m
from ddp_launcher.settings.schema import SweepSettings

LOST_PEER = "RuntimeError: [gloo] Connection closed by peer"
SILENCE_S = 15
FENCE_S = 2  # from a new attempt's record until a lost node has killed the old one's ranks


class Wire:
    """Keeps its messages in order, and may be slow."""

    def __init__(self, world):
        self.world, self.free_at = world, 0

    def send(self, deliver, *args):
        world = self.world
        delay = world.random.uniform(1, 8) if world.chance(0.005) else world.random.uniform(0, 0.01)
        self.free_at = max(self.free_at, world.now + delay)
        world.at(self.free_at, deliver, *args)


class Task:
    """One attempt's share on a node: its worker, supervisor and ranks."""

    def __init__(self, node, attempt_id, orders):
        self.node, self.world, self.id, self.job, self.share = node, node.world, attempt_id, orders.job, orders.share
        self.alive, self.reported, self.stopped = set(), set(), set()
        self.has_started = self.is_over = self.is_asking = False
        if self.world.chance(0.01):
            self.later(0.1, self.end, "its port cannot be used")
        else:
            self.later(self.world.random.uniform(0, 1), self.emit, m.Prepared(20000))

    def later(self, delay_s, action, *args):
        self.world.after(delay_s, lambda: self.is_over or action(*args))

    def emit(self, event):
        # A link loses nothing unless it is cut. But once ranks run, the coordinator copes with one gap all the same.
        may_be_lost = self.has_started and self.id not in self.world.gaps and not getattr(event, "problem", None)
        if may_be_lost and self.world.chance(0.01 if isinstance(event, m.Ended) else 0.005):
            self.world.gaps.add(self.id)
            self.world.disturbed.add(self.job.num)
            self.world.seen[f"lost {type(event).__name__}"] += 1
        else:
            self.node.emit(self.id, event)

    def command(self, command):
        match command:
            case m.Start():
                self.start()
            case m.Stop() if not self.has_started:
                self.end()
            case m.Stop():
                self.stopped |= self.alive - self.reported
                for rank in sorted(self.alive):
                    self.later(command.grace_s, self.exit, rank, -signal.SIGKILL)
                    if rank not in self.reported and self.world.chance(0.8):  # else it ignores the signal
                        self.later(0.1, *self.world.random.choice([(self.finish, rank), (self.exit, rank, -15)]))
            case m.Verdict() if self.is_asking:
                self.hear(command)

    def start(self):
        world = self.world
        others = [task for task in world.tasks[self.job.num] if task.alive and task.id != self.id]
        assert not others, f"two attempts of job {self.job.num} run at once"
        self.has_started, self.alive = True, set(self.share.ranks)
        if world.chance(0.005):
            world.disturbed.add(self.job.num)
            self.later(world.random.uniform(0, 3), self.end, "the process that watched its ranks was killed")
        for rank in self.share.ranks:
            fates = [(self.fail, rank, "ValueError"), (self.fail, rank, LOST_PEER), (self.exit, rank, -signal.SIGSEGV)]
            action = world.random.choice(fates) if world.chance(0.05) else (self.finish, rank)
            hangs = world.jobs[self.job.num].timeout_s and world.chance(0.05)
            if not hangs:
                self.later(world.random.uniform(1, 3), *action)

    def report(self, rank):
        is_news = rank in self.alive and rank not in self.reported
        self.reported.add(rank)
        return is_news

    def fail(self, rank, text):
        if self.report(rank):
            self.emit(m.Raised(rank, "raised", text, None, rank in self.stopped))
            self.later(0.1, self.exit, rank, 1)

    def finish(self, rank):
        if not self.report(rank):
            return
        self.emit(m.Output(self.job.num, rank, False, "a line\n"))
        if rank == 0:
            self.is_asking = True
            self.emit(m.TaskEnded(rank in self.stopped))
            self.later(5, lambda: self.is_asking and self.hear(m.Verdict(is_final=False)))
        else:
            self.emit(m.Returned(rank, True, stopped=rank in self.stopped))
            self.later(0.1, self.exit, rank, 0)

    def hear(self, verdict):
        self.is_asking = False
        if 0 not in self.alive:
            return
        if verdict.is_final:
            self.emit(m.CallingCallbacks())
            self.world.heard[self.job.num].append(verdict.failure is None)
        self.emit(m.Returned(0, True, m.Value(b"", str(self.job.num), None), stopped=0 in self.stopped))
        self.later(0.1, self.exit, 0, 0)

    def exit(self, rank, code):
        if rank in self.alive and not (code == -signal.SIGSEGV and rank in self.reported):
            self.alive.remove(rank)
            self.emit(m.Exited(rank, code, "", rank in self.stopped))
            if not self.alive:
                self.later(0.05, self.end)

    def end(self, problem=None):
        if not self.is_over:
            self.is_over, self.alive = True, set()
            del self.node.tasks[self.id]
            self.emit(m.Ended("got SIGTERM", node_lost=True) if self.node.is_leaving else m.Ended(problem))


class Node:
    def __init__(self, world, name):
        devices = tuple(map(str, range(world.random.choice([0, 2, 4, 8]))))
        self.info = m.NodeInfo(name, devices, 8, 1, name, most_ranks=world.random.choice([3, 1000, 1000]))
        self.world, self.tasks = world, {}
        self.up, self.down = Wire(world), Wire(world)
        self.is_cut = self.is_leaving = False

    def send(self, envelope):
        self.down.send(self.carry_out, envelope.attempt_id, envelope.command)

    def carry_out(self, attempt_id, command):
        if self.is_cut or (self.is_leaving and isinstance(command, m.Prepare)):
            return
        if isinstance(command, m.Prepare):
            self.tasks[attempt_id] = task = Task(self, attempt_id, command)
            self.world.tasks[command.job.num].append(task)
            load = Counter(device for task in self.tasks.values() for device in task.share.devices or ())
            assert max(load.values(), default=0) <= self.world.settings.jobs_per_device, "a device is leased twice"
            ranks = sum(len(task.share.ranks) for task in self.tasks.values())
            assert len(self.tasks) == 1 or ranks <= self.info.most_ranks
        elif task := self.tasks.get(attempt_id):
            task.command(command)

    def emit(self, attempt_id, event):
        if not self.is_cut:
            self.up.send(self.world.coordinator.on_event, self.info.name, m.FromNode(attempt_id, event))

    def go(self):
        """Cut off with its ranks still running, stalled and heard again too late, or evicted."""
        way = self.world.random.choice(["cut", "stalled", "evicted"])
        self.world.seen[way] += 1
        self.is_cut, self.is_leaving = way == "cut", way == "evicted"
        if way == "stalled":
            self.up.free_at = self.down.free_at = max(self.up.free_at, self.down.free_at, self.world.now + 20)
        if way == "evicted":
            for task in list(self.tasks.values()):
                task.command(m.Stop(StopReason.INTERRUPT, 1))
        self.world.after(SILENCE_S, self.world.coordinator.lose_node, self.info.name, "has gone")


class World:
    def __init__(self, seed, job_count):
        self.random = draw = random.Random(seed)
        self.now, self.agenda, self.order = 0.0, [], itertools.count()
        self.settings = SweepSettings(
            n_jobs=draw.choice([None, None, 3]),
            jobs_per_device=draw.choice([1, 1, 2]),
            stagger_s=draw.choice([0, 0, 0, 0.2]),
            grace_s=draw.choice([1, 5]),
            on_failure=draw.choice(["continue"] * 7 + ["stop"]),
        )
        self.store, placer = Wire(self), Placer(self.settings.n_jobs, self.settings.jobs_per_device, 1)
        self.coordinator = Coordinator(self.settings, placer, lambda event: self.store.send(self.on_event, event))
        self.nodes, self.names, self.jobs = [], itertools.count(), {}
        self.tasks, self.heard, self.events = defaultdict(list), defaultdict(list), defaultdict(list)
        self.seen, self.gaps, self.disturbed, self.start_times = Counter(), set(), set(), []
        for _ in range(draw.randint(2, 4)):
            self.add_node()
        span_s = job_count
        for num in range(job_count):
            self.at(draw.choice([0, draw.uniform(0, span_s)]), self.submit, num)
            if self.chance(0.1):
                self.at(draw.uniform(0, span_s), self.coordinator.cancel, num, m.Stop(StopReason.INTERRUPT, 1))
        for _ in range(job_count // 30):
            self.at(draw.uniform(0, span_s), self.add_node)
            self.at(draw.uniform(0, span_s), self.remove_node)
            self.at(draw.uniform(0, span_s), self.coordinator.forward_signal, signal.SIGUSR1)
        if self.chance(0.25):
            when = draw.uniform(0, span_s)
            for delay_s in (0, 0.5)[: draw.randint(1, 2)]:
                self.at(when + delay_s, self.coordinator.interrupt, draw.choice([signal.SIGINT, signal.SIGTERM]))

    def chance(self, probability):
        return self.random.random() < probability

    def at(self, when, action, *args):
        heapq.heappush(self.agenda, (when, next(self.order), action, args))

    def after(self, delay_s, action, *args):
        self.at(self.now + delay_s, action, *args)

    def add_node(self):
        self.nodes.append(node := Node(self, f"node{next(self.names)}"))
        self.coordinator.add_node(node.info, node.send)

    def remove_node(self):
        if len(self.nodes) > 1 or (self.nodes and self.chance(0.2)):
            self.nodes.pop(self.random.randrange(len(self.nodes))).go()

    def submit(self, num):
        draw = self.random.choice
        spec = m.JobSpec(num, "", b"", f"/{num}", {}, False, "auto", 1, max_restarts=draw([0, 0, 1, 3]))
        demand = Demand(nproc=draw([1, 1, 2, 4]), nodes=draw([1] * 8 + [2, None]), port=draw([None] * 20 + [5000]))
        self.jobs[num] = Job(spec, [], [], demand, draw([None, 20]), "")
        self.coordinator.submit(self.jobs[num])

    def on_event(self, event):
        self.seen[type(event).__name__] += 1
        if isinstance(getattr(event, "job", None), Job):
            self.events[event.job.num].append(event)
        if failure := getattr(event, "failure", None):
            self.seen["timed out"] += "timeout_s" in failure.summary
        self.seen["given up"] += isinstance(event, events.Notice) and "did not report" in event.text
        if isinstance(event, events.JobStarting):
            self.start_times.append(self.now)
            for task in self.tasks[event.job.num]:
                if task.id < event.attempt_id:
                    self.after(FENCE_S, task.end)
            self.after(0.001, self.coordinator.on_recorded, event.attempt_id, m.Stamp("", self.now))

    def run(self, most_s):
        """Until nothing is due any more."""
        while (timer_s := self.coordinator.advance(self.now)) is not None or self.agenda:
            assert self.now < most_s, "the sweep does not end"
            if timer_s is not None and not (self.agenda and self.agenda[0][0] < self.now + timer_s):
                self.now += timer_s + 1e-9
                continue
            when, _, action, args = heapq.heappop(self.agenda)
            self.now = max(self.now, when)
            self.coordinator.advance(self.now)
            action(*args)
        return self
