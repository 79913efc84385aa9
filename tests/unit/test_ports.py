import contextlib
import itertools
import socket
from dataclasses import replace
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ddp_launcher.lifecycle import StopReason
from ddp_launcher.node.fork_server.pool import Cancelled
from ddp_launcher.node.ports import HeldByAnotherJob, Port, candidates
from ddp_launcher.node.worker import AttemptTask, NodeContext
from ddp_launcher.protocol import node as m
from ddp_launcher.settings.schema import SweepSettings
from harness import free_ports


def test_a_held_port_is_open_to_its_job_and_closed_to_other_jobs():
    held = Port(free_ports(1), loopback=True)
    with pytest.raises(HeldByAnotherJob):
        Port(held.number, loopback=True)
    socket.create_server(("127.0.0.1", held.number)).close()
    held.release()
    Port(held.number, loopback=True).release()


@given(st.integers(1024, 65535), st.integers(0, 10**6))
def test_ports_never_run_out(base, job):
    first = list(itertools.islice(candidates(base, job, 32768), 500))
    assert len(set(first)) == 500
    assert all(1024 <= port < (32768 if base < 32768 else 65536) for port in first)
    assert first[0] == base + job or base + job >= 32768


def test_a_node_passes_the_turn_on_only_once_it_holds_the_jobs_port():
    """Otherwise two sweeps could deadlock, one with the port and the other with the GPUs of the next node."""
    number, heard = free_ports(1), []
    locks = SimpleNamespace(holding=lambda devices, **_: contextlib.nullcontext(devices))
    node = NodeContext(m.NodeInfo("a", ("0",), 1, 1, ""), None, {}, None, locks, SweepSettings(), {})
    job = m.JobSpec(0, "id", b"", "", {"MASTER_PORT": str(number)}, False, "auto", 1, 0)
    share = m.NodeShare(0, 2, range(1), 2, ("0",), 1)
    task = AttemptTask(node, m.Prepare(job, share, None), heard.append)
    task.command(m.Stop(StopReason.CANCEL, 0))  # so that it gives up at its first wait
    with Port(number, loopback=True):
        assert task.run() == m.Ended()
    assert heard == []

    def lend(*_):
        raise Cancelled

    task = AttemptTask(
        replace(node, fork_servers=SimpleNamespace(lend=lend)), m.Prepare(job, share, None), heard.append
    )
    assert task.run() == m.Ended() and heard == [m.Locked()]
