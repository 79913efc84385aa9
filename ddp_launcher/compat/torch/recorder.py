"""torch's flight recorder, which notes each collective of a rank. Without it, calls can only be counted."""

import contextlib
import json
import sys
from dataclasses import dataclass
from typing import Any

from ddp_launcher.compat.torch.group_hooks import C10D

_GLOO, _NCCL = "_dump_fr_trace_json", "_dump_nccl_trace_json"


@dataclass(frozen=True)
class Entry:
    name: str
    group: str
    number: int  # gloo's tag for the call, by which it pairs the ranks' calls
    input_sizes: list[list[int]]
    entered_at_ns: int  # by the clock of `time.time_ns`


def has_gloo() -> bool:
    """Whether this torch can record gloo's collectives."""
    return hasattr(sys.modules["torch._C._distributed_c10d"], _GLOO)


def count_collectives() -> int:
    """A number that changes whenever this rank enters or finishes a collective."""
    count = sum(entered + finished for dump in (_GLOO, _NCCL) for entered, finished in _counters(dump))
    with contextlib.suppress(AttributeError):
        for group in list(sys.modules[C10D]._world.pg_map):  # they count their calls even without the recorder
            with contextlib.suppress(Exception):  # not every backend does
                count += group._get_sequence_number_for_group()
    return count


def has_seen_nccl() -> bool:
    """Whether this rank has made any call over NCCL, also a `send` or a `recv`."""
    return any(entered for entered, _ in _counters(_NCCL))


def has_unfinished_nccl() -> bool:
    """Only from the counters. NCCL's entries would query CUDA events, which can break the capture of a CUDA graph."""
    # `send` and `recv` are numbered apart from the collectives, so an unfinished call may have the lower number.
    return any(finished != entered for entered, finished in _counters(_NCCL))


def unfinished_gloo() -> list[Entry]:
    """Oldest first. This takes 0.1 s once the recorder is full, since `onlyActive` filters none of gloo's entries."""
    with contextlib.suppress(KeyError, AttributeError):
        return [
            Entry(
                entry["profiling_name"].rpartition(":")[2],
                entry["process_group"][0],
                entry["collective_seq_id"],
                entry["input_sizes"],
                entry["time_created_ns"],
            )
            for entry in _dump(_GLOO, with_entries=True).get("entries", ())
            if not entry["retired"]
        ]
    return []


def _counters(dump: str) -> list[tuple[int, int]]:
    """For each process group, the numbers of the last collective that was entered and of the last that finished."""
    if dump == _NCCL and getattr(sys.modules["torch"].version, "hip", None):
        return []  # on ROCm this dump calls into each communicator, which may hang while we hold the GIL
    with contextlib.suppress(KeyError, ValueError):
        return [
            (max(0, int(group["last_enqueued_collective"])), max(0, int(group["last_completed_collective"])))
            for group in _dump(dump, with_entries=False).get("pg_status", {}).values()
        ]
    return []


def _dump(name: str, *, with_entries: bool) -> dict[str, Any]:
    with contextlib.suppress(Exception):  # an older torch lacks the function, and a CPU build lacks NCCL's
        return dict(json.loads(getattr(sys.modules["torch._C._distributed_c10d"], name)(with_entries)))
    return {}
