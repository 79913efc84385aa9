import itertools
import socket

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ddp_launcher.node.ports import HeldByAnotherJob, Port, candidates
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
