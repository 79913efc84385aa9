"""Reading torch's counters, with stand-ins for the builds that have a GPU."""

import sys
from types import SimpleNamespace

import pytest

from ddp_launcher.compat.torch import recorder
from ddp_launcher.compat.torch.group_hooks import C10D

pytestmark = pytest.mark.matrix


class Group:
    calls = 0

    def _get_sequence_number_for_group(self):
        return self.calls


@pytest.mark.parametrize("hip, is_dumped", [(None, True), ("7.0", False)])
def test_calls_are_counted_without_the_recorder_which_is_not_asked_on_rocm(monkeypatch, hip, is_dumped):
    group, dumps = Group(), []
    native = SimpleNamespace(_dump_nccl_trace_json=lambda _: dumps.append(1) or "{}")
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(version=SimpleNamespace(hip=hip)))
    monkeypatch.setitem(sys.modules, "torch._C._distributed_c10d", native)
    monkeypatch.setitem(sys.modules, C10D, SimpleNamespace(_world=SimpleNamespace(pg_map=[object(), group])))
    before = recorder.count_collectives()
    group.calls += 1
    assert recorder.count_collectives() != before and bool(dumps) is is_dumped
