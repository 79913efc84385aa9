"""Requests that reach a leader through the sweep's folder."""

import os

import pytest

from ddp_launcher.cli import asking
from ddp_launcher.errors import LauncherError
from ddp_launcher.store import lock, requests
from ddp_launcher.store.requests import CancelJob, CancelSweep, WarnOfTimeLimit


@pytest.fixture
def sweep_dir(tmp_path, monkeypatch):
    monkeypatch.setattr(requests, "_LOOK_EVERY_S", 0.01)
    monkeypatch.setattr(asking, "_PATIENCE_WITHOUT_LOCK_S", 0.1)
    (tmp_path / ".ddp").mkdir()
    return tmp_path


def files_left(sweep_dir):
    return [path.name for path in sweep_dir.glob(".ddp/*/*")]


def test_requests_arrive_in_order_and_can_be_repeated(sweep_dir):
    sent, taken = [CancelJob(10), CancelJob(9), CancelSweep(), CancelJob(10)], []
    with lock.holding_lock(sweep_dir), requests.taking_requests(sweep_dir, lambda each, _: not taken.append(each)):
        (sweep_dir / ".ddp/requests").mkdir()
        for junk in ("7", ".nfs001", "CancelJob.1", "CancelJob-x.1"):
            (sweep_dir / ".ddp/requests" / junk).touch()
        for request in sent:
            asking.tell(sweep_dir, [request], otherwise="")
    assert taken == sent
    for request in sent:
        requests.send(sweep_dir, request)
    with requests.taking_requests(sweep_dir, lambda each, _: not taken.append(each)):
        assert taken == sent * 2


def test_each_leader_of_an_array_answers_its_own_requests(sweep_dir):
    def leader_of(job):
        def take(request, answer):
            if request.job == job:
                answer(f"from {job} \udc80")
            return request.job == job

        return requests.taking_requests(sweep_dir, take)

    with lock.holding_lock(sweep_dir), leader_of(0), leader_of(1):
        answers = asking.ask(sweep_dir, [CancelJob(1), CancelJob(0)], otherwise="")
    assert answers == ["from 1 \\udc80", "from 0 \\udc80"] and files_left(sweep_dir) == []


def test_a_request_that_nobody_takes_is_withdrawn(sweep_dir):
    with pytest.raises(LauncherError, match=r"No running sweep has answered in .*, so nothing happened\.$"):
        asking.tell(sweep_dir, [CancelSweep()], otherwise="nothing happened")
    assert files_left(sweep_dir) == []


def test_a_sweep_may_end_without_an_answer(sweep_dir, monkeypatch):
    monkeypatch.setattr(asking.queue, "is_live", lambda _: bool(files_left(sweep_dir)))
    with requests.taking_requests(sweep_dir, lambda *_: True):
        assert asking.ask(sweep_dir, [CancelSweep()], otherwise="") == [None]


def test_withdrawing_by_value_leaves_other_requests(sweep_dir):
    sent = [requests.send(sweep_dir, WarnOfTimeLimit(index)) for index in (1, 1, 11)]
    requests.withdraw(sweep_dir, WarnOfTimeLimit(1))
    assert [request.is_waiting() for request in sent] == [False, False, True]


def test_a_starting_sweep_drops_old_requests_but_not_one_that_is_waiting(sweep_dir):
    old, waiting = requests.send(sweep_dir, CancelJob(0)), requests.send(sweep_dir, CancelSweep())
    for path in sweep_dir.glob(".ddp/requests/*"):
        os.utime(path, (0, 0))
    assert waiting.is_waiting()
    with lock.holding_lock(sweep_dir):
        requests.withdraw_stale(sweep_dir)
    assert (old.is_waiting(), waiting.is_waiting()) == (False, True)
