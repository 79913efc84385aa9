"""Which fork server a job gets. The processes are replaced by objects that answer at once."""

import dataclasses
import types

import pytest

from ddp_launcher.errors import LauncherError
from ddp_launcher.node.fork_server import head_start, pool
from ddp_launcher.protocol.fork_server import Preloaded
from ddp_launcher.protocol.program import Libraries

LIBRARIES = Libraries(["json"], [], frozenset(), frozenset())


@pytest.fixture
def servers(monkeypatch):
    """All that were started. Their imports read MODE, and `reports` holds their next answers to `preload`."""

    class Fake:
        def __init__(self, setup):
            self.setup, self.is_alive = setup, True
            state.started.append(self)

        def import_early(self, libraries):
            pass

        def preload(self, libraries):
            self.libraries = libraries
            return state.reports.pop(0) if state.reports else Preloaded({}, {})

        def depends_on(self, name):
            return name == "MODE"

        def close(self):
            self.is_alive = False

    state = types.SimpleNamespace(started=[], reports=[])
    monkeypatch.setattr(pool, "ForkServer", Fake)
    monkeypatch.setattr(head_start, "ForkServer", Fake)
    return state


def new_pool():
    return pool.ForkServerPool(types.SimpleNamespace(libraries=LIBRARIES, path=[], cwd="/", open_files=9), {}, "warm")


def borrow(fork_servers, **environment):
    with fork_servers.lend(environment, is_cancelled=lambda: False) as server:
        return server


def test_a_variable_that_no_import_reads_needs_no_second_server(servers):
    fork_servers = new_pool()
    assert [borrow(fork_servers, TAG=tag) for tag in "abc"] == servers.started * 3


def test_a_value_gets_a_server_from_its_third_job_on_and_four_are_kept(servers):
    fork_servers = new_pool()
    assert borrow(fork_servers, MODE="first").libraries == LIBRARIES
    for mode in "abcdef":
        assert [borrow(fork_servers, MODE=mode).libraries for _ in range(4)] == [None, None, LIBRARIES, LIBRARIES]
    kept = [server.setup.environment["MODE"] for server in servers.started if server.is_alive and server.libraries]
    assert kept == list("cdef")


def test_an_unsafe_module_is_left_out_of_a_new_server(servers):
    servers.reports.append(Preloaded({"lib": "starts a thread at import"}, {}))
    assert borrow(new_pool()).libraries.excluded == {"lib"}
    assert [server.is_alive for server in servers.started] == [False, True]


@pytest.mark.parametrize("deaths, libraries", [(1, LIBRARIES), (2, None)])
def test_ranks_start_cold_after_the_second_death_during_the_imports(servers, deaths, libraries):
    servers.reports += ["was killed by SIGKILL"] * deaths
    assert borrow(new_pool()).libraries == libraries


def test_a_job_fails_if_no_server_starts_at_all(servers):
    servers.reports += ["exited with code 1"] * 4
    with pytest.raises(LauncherError, match="the process that starts ranks exited with code 1"):
        borrow(new_pool())


def test_ranks_start_cold_where_a_fork_is_not_safe(servers, monkeypatch, caplog):
    monkeypatch.setattr(pool.process, "IS_LINUX", False)
    with caplog.at_level("INFO"):
        assert borrow(new_pool()).libraries is None
    assert "a fork is not safe" in caplog.text


@pytest.mark.parametrize(
    "setup_changes, libraries, is_taken",
    [
        ({}, LIBRARIES, True),
        ({"environment": {"X": "1"}}, LIBRARIES, False),
        ({"cwd": "/elsewhere"}, LIBRARIES, False),
        ({}, None, False),
        ({}, dataclasses.replace(LIBRARIES, modules=[]), False),
        ({}, dataclasses.replace(LIBRARIES, excluded=frozenset({"json"})), False),
    ],
)
def test_a_head_start_is_taken_once_and_only_if_it_equals_a_new_server(servers, setup_changes, libraries, is_taken):
    early = head_start.HeadStart({}, {}, ranks=1)
    early.add("json")
    (server,) = servers.started
    setup = dataclasses.replace(server.setup, **setup_changes)
    assert [early.take(setup, libraries), early.take(setup, libraries)] == [server if is_taken else None, None]
    early.discard()
    assert server.is_alive == is_taken
