"""A real `Sweep`, coordinator and job store around a node that runs no process."""

import contextlib
import hashlib
import json
from dataclasses import replace

from ddp_launcher.coordinator.inputs import NodeAdded, NodeEvent
from ddp_launcher.coordinator.job import Job
from ddp_launcher.coordinator.placement import Demand, Placer
from ddp_launcher.history.plan import Planner
from ddp_launcher.history.sweep_folder import SweepFolder
from ddp_launcher.protocol import node as m
from ddp_launcher.rank.task.values import describe_value
from ddp_launcher.settings.schema import SweepSettings
from ddp_launcher.sweep.job_store import JobStore
from ddp_launcher.sweep.loop import Loop
from ddp_launcher.sweep.sweep import Sweep

HANG = object()


class FakeNode:
    """`task(config, folder)` is a generator. It yields (step, metrics) to log, or HANG to wait until it is stopped."""

    def __init__(self, loop, task):
        self.loop, self.task = loop, task
        self.jobs, self.runs, self.questions, self.started = {}, {}, {}, []

    def emit(self, attempt, *events):
        for event in events:
            self.loop.post(NodeEvent("node", m.FromNode(attempt, event)))

    def send(self, message):
        attempt = message.attempt_id
        match message.command:
            case m.Prepare(job):
                self.jobs[attempt], self.questions[attempt] = job, 0
                self.emit(attempt, m.Prepared(20000))
            case m.Start():
                job = self.jobs[attempt]
                self.started.append(job.num)
                self.runs[attempt] = self.task(json.loads(job.config), job.output_dir)
                self.go_on(attempt)
            case m.ContinueTrial():
                self.go_on(attempt)
            case m.Stop():
                self.emit(attempt, m.Exited(0, -15, "", stopped=True), m.Ended())

    def go_on(self, attempt):
        try:
            while (logged := next(self.runs[attempt])) is not HANG:
                step, values = logged
                is_question = self.jobs[attempt].watched_metric in values
                self.questions[attempt] += is_question
                line = json.dumps({"step": step, **values, "_attempt": attempt}).encode() + b"\n"
                self.emit(attempt, m.Metrics(step, values, line, self.questions[attempt] if is_question else None))
                if is_question:
                    return
        except StopIteration as end:
            value = describe_value(end.value, None)
            self.emit(attempt, m.Returned(0, True, value), m.Exited(0, 0, "", stopped=False), m.Ended())
        except Exception as error:
            self.emit(attempt, m.Raised(0, f"raised {error!r}", "", None), m.Exited(0, 1, "", False), m.Ended())


def make_job(sweep_dir, overrides, num, subdir=None):
    config = json.dumps(dict(override.lstrip("+").split("=", 1) for override in overrides))
    spec = m.JobSpec(num, "", config.encode(), str(sweep_dir / (subdir or str(num))), {}, False, "auto", 1, 0)
    fingerprint = hashlib.sha256(config.encode()).hexdigest()
    return Job(spec, overrides, list(overrides), Demand(1), None, fingerprint)


class FakeConfigs:
    """Stands in for the composer. `changes` are made to each `Job`."""

    def __init__(self, sweep_dir):
        self.sweep_dir, self.subdir, self.changes, self.on_compose = sweep_dir, None, {}, lambda overrides: None

    def compose(self, given, num, folder=None):
        self.on_compose(given)
        return replace(make_job(self.sweep_dir, given, num, folder or self.subdir), **self.changes)

    def is_group(self, key):
        return False

    def differing_keys(self, job, saved):
        return []

    def is_same_apart_from(self, keys, job, record, saved):
        return False

    def paths_into(self, job, folder):
        return []


@contextlib.contextmanager
def fake_sweep(sweep_dir, task, folder_kind=SweepFolder, configs=None, **settings):
    settings = SweepSettings(**{"n_jobs": 1, **settings})
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(contextlib.closing(folder_kind(str(sweep_dir), settings.resume)))
        loop = Loop(settings, Placer(settings.n_jobs, 1, 1))
        store = stack.enter_context(contextlib.closing(JobStore(folder, loop.post, loop.crash)))
        stack.callback(loop.close)
        loop.subscribe(store.on_event)
        sweep = Sweep(settings, loop, store)
        sweep.configs = configs or FakeConfigs(sweep_dir)
        sweep.planner = Planner(folder.earlier, sweep.configs, settings)
        sweep.run = lambda overrides, num: sweep.submit(sweep.planner.plan(overrides, num))
        sweep.node = FakeNode(loop, task)
        loop.post(NodeAdded(m.NodeInfo("node", (), 8, 1, ""), sweep.node.send))
        yield sweep
    loop.raise_if_crashed()
