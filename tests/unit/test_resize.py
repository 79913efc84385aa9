"""`hydra-ddp resize`, in memory. test_simulation.py resizes whole sweeps."""

from types import SimpleNamespace

import pytest

from ddp_launcher.cli import asking, resize
from ddp_launcher.coordinator import events, inputs
from ddp_launcher.coordinator.coordinator import Coordinator
from ddp_launcher.coordinator.grants import GrantPlacer, Shape
from ddp_launcher.coordinator.job import Job
from ddp_launcher.coordinator.placement import Demand, Placer
from ddp_launcher.errors import LauncherError
from ddp_launcher.protocol import node as m
from ddp_launcher.settings.schema import SweepSettings
from ddp_launcher.steering.resizing import describe_resize
from fake_search import search, statuses
from fake_sweep import HANG


def job(num, demand=None):
    return Job(m.JobSpec(num, "", b"", "", {}, False, "auto", 1, 0), [], [], demand or Demand(1), None, "")


class Bench:
    """A coordinator with five jobs, and one node of four devices and four cores."""

    def __init__(self, demand, placer=None, **node):
        self.events, self.commands = [], []
        self.post = Coordinator(SweepSettings(), placer or Placer(2, 1, 1), self.events.append).handle
        self.post(inputs.NodeAdded(m.NodeInfo("a", tuple("0123"), 4, 1, "", **node), self.commands.append))
        for num in range(5):
            self.post(inputs.Submit(job(num, demand)))

    def report(self, attempt_id, event):
        self.post(inputs.NodeEvent("a", m.FromNode(attempt_id, event)))

    def resize(self, n_jobs, batch_size=None):
        self.post(inputs.Resize(n_jobs))
        return describe_resize([event for event in self.events if isinstance(event, events.Resized)][-1], batch_size)

    @property
    def prepared(self):
        return [each.command.job.num for each in self.commands if isinstance(each.command, m.Prepare)]


@pytest.mark.parametrize(
    "demand, node, n_jobs, batch_size, at_once, reason",
    [
        (Demand(1), {}, 4, 5, 4, None),
        (Demand(1), {}, 5, 5, 4, "the devices hold no more with jobs_per_device=1"),
        (Demand(2), {}, None, 5, 2, "the devices hold no more with jobs_per_device=1"),
        (Demand(1, devices=("2",)), {}, 3, 5, 1, "the devices hold no more with jobs_per_device=1"),
        (Demand(1, port=5000), {}, 3, 5, 1, "the jobs set the same MASTER_PORT"),
        (Demand(1), {"most_ranks": 3, "limit": "files"}, 4, 5, 3, "the limit on files allows no more ranks"),
        (Demand(1, devices_per_rank=0), {}, None, 5, 4, "the nodes hold no more"),
        (Demand(1, devices_per_rank=0), {}, 8, 5, 5, "the sweeper has submitted no more in this batch"),
    ],
)
def test_the_answer_says_how_many_jobs_really_start(demand, node, n_jobs, batch_size, at_once, reason):
    bench = Bench(demand, **node)
    limit = f" At most {at_once} can run at once, since {reason}." if reason else ""
    assert bench.resize(n_jobs, batch_size) == f"n_jobs is now {n_jobs or 'auto'}.{limit}"
    assert len(bench.prepared) == at_once


def test_the_answer_promises_nothing_on_an_engine_or_in_an_ending_sweep():
    bench = Bench(Demand(1), GrantPlacer(2, 1, 1, lambda _: Shape(1, 1, 1)))
    assert "as far as the cluster grants" in bench.resize(4)
    bench.post(inputs.Halt())
    assert "no further job starts" in bench.resize(4)


def test_a_job_that_still_waits_for_its_devices_goes_back_to_the_queue():
    bench = Bench(Demand(1))
    bench.report(0, m.Prepared(1))
    bench.resize(1)
    assert [each.attempt_id for each in bench.commands if isinstance(each.command, m.Stop)] == [1]
    bench.report(1, m.Ended())
    assert bench.prepared == [0, 1] and not any(isinstance(event, events.JobEnded) for event in bench.events)
    bench.resize(3)
    assert bench.prepared == [0, 1, 1, 2]


def test_a_resize_lifts_a_searchs_own_n_jobs(tmp_path):
    sweeps = []

    def task(num, x):
        if num == 0:
            sweeps[0].resize(2, lambda _: None)
            yield HANG
        if num == 2:
            sweeps[0].cancel_job(0)
        return x

    search(tmp_path, task, on_draw=lambda _, sweep: sweeps.append(sweep), n_trials=3, n_jobs=1)
    assert statuses(tmp_path) == ["cancelled", "done", "done"]


@pytest.mark.parametrize(
    "folder, n_jobs, message",
    [
        *[(".", text, "is not valid. Use a whole number") for text in ("0", "-2", "1.5", "two", "")],
        ("missing", "2", "holds no sweep"),
        (".", "2", "No running sweep has answered in .*, so n_jobs is unchanged"),
    ],
)
def test_a_wrong_folder_or_number_changes_nothing(tmp_path, monkeypatch, folder, n_jobs, message):
    monkeypatch.setattr(asking, "_PATIENCE_WITHOUT_LOCK_S", 0)
    (tmp_path / ".ddp/jobs").mkdir(parents=True)
    with pytest.raises(LauncherError, match=message):
        resize.execute(SimpleNamespace(dir=tmp_path / folder, n_jobs=n_jobs))
    assert not any(path.is_file() for path in tmp_path.rglob("*"))


@pytest.mark.parametrize(
    "n_jobs, of_sweeper, resized, before, after",
    [
        (4, None, 1, 4, 4),
        (None, None, 1, 2, 2),
        (1, None, 4, 16, 4),
        (None, 4, 2, 4, 4),
        (None, 1, 4, 16, 4),
        (None, 1, None, 16, 2),
    ],
)
def test_jobs_get_fewer_threads_to_make_room_but_never_more(n_jobs, of_sweeper, resized, before, after):
    commands = []
    post = Coordinator(SweepSettings(), Placer(n_jobs, 1, 1), lambda _: None).handle
    post(inputs.NodeAdded(m.NodeInfo("a", tuple("01234567"), 16, 1, ""), commands.append))
    post(inputs.ExpectBatch(job(0), 20, of_sweeper))
    post(inputs.Resize(resized))
    post(inputs.Submit(job(0)))
    warm, prepare = (each.command for each in commands)
    assert (warm.threads, prepare.share.threads) == (before, after)
