"""Which collective a thread is in, read from its innermost frame and from the flight recorder.

The recorder lacks `send`, `recv`, `new_group` and a broadcast's root, so those come from the frame's variables. Only
torch's frames are read so: before Python 3.13, `f_locals` makes a copy that keeps the tensors alive until the function
returns.
"""

import sys
import traceback
from collections.abc import Mapping, Sequence
from dataclasses import replace
from types import FrameType
from typing import Any

from ddp_launcher.compat.torch.group_hooks import C10D, Group, describe_group
from ddp_launcher.compat.torch.recorder import Entry
from ddp_launcher.protocol.watch import Collective

# Native calls in these modules wait for collectives: DDP's reducer, and the end of a backward pass.
_WAITING_MODULES = ("torch.distributed.", "torch.nn.parallel.", "torch.autograd")
# A functional collective, such as DTensor's, reaches its native wait through these.
_DISPATCHING_MODULES = ("torch._ops", "torch._library.")
_TRANSFERS = ("send", "recv", "isend", "irecv", "send_object_list", "recv_object_list")
_HAVE_EQUAL_SIZES = ("all_reduce", "broadcast", "reduce")

Unfinished = dict[str, list[Collective]]  # by group, oldest first


def unfinished_by_group(entries: Sequence[Entry], groups: Mapping[str, Group]) -> Unfinished:
    """Groups that torch.distributed did not form are left out."""
    unfinished: Unfinished = {}
    for entry in entries:
        group = groups.get(entry.group)
        # After the default group is destroyed, names are given out again. An older entry is the earlier group's.
        if group and entry.entered_at_ns >= group.formed_at_ns:
            shapes = " and ".join(str(shape or "a scalar") for shape in entry.input_sizes)
            sizes = f"of {shapes}" if entry.name in _HAVE_EQUAL_SIZES else ""
            call = Collective(entry.name, group.ranks, entry.group, sizes, number=entry.number)
            unfinished.setdefault(entry.group, []).append(call)
    return unfinished


def find_call(frame: FrameType, unfinished: Unfinished, groups: Mapping[str, Group]) -> Collective | None:
    """The call that a thread with this innermost frame seems to wait for."""
    while frame.f_back and _module_of(frame).startswith(_DISPATCHING_MODULES):
        frame = frame.f_back
    if _module_of(frame) == C10D:
        if forming := _frame_that_forms_a_group(frame):
            return Collective("new_group", describe_group(forming.f_locals).ranks)
        function = frame.f_code.co_name
        if "async_op" in frame.f_code.co_varnames or function in (*_TRANSFERS, "monitored_barrier"):
            return _read_call(function, frame.f_locals, unfinished, groups)
    if unfinished and _module_of(frame).startswith(_WAITING_MODULES):
        return next(iter(unfinished.values()))[0]
    return None


def is_blocking_collective(frame: FrameType) -> bool:
    """Whether this is the frame of a function such as `all_reduce`, called to return only when it has finished."""
    return _module_of(frame) == C10D and frame.f_locals.get("async_op") is False


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _frame_that_forms_a_group(frame: FrameType) -> FrameType | None:
    """Later versions of torch connect the group in a function that this one calls."""
    frames = (each for each, _ in traceback.walk_stack(frame))
    return next((each for each in frames if each.f_code.co_name == "_new_process_group_helper"), None)


def _read_call(
    function: str, variables: Mapping[str, Any], unfinished: Unfinished, groups: Mapping[str, Group]
) -> Collective | None:
    c10d = sys.modules[C10D]
    # A rank that is no member of a group has a number in its place, and its call returns at once.
    name = getattr(variables.get("group") or c10d.GroupMember.WORLD, "group_name", "")
    if (group := groups.get(name)) is None:
        return None
    word, peer = _other_rank(variables, group)
    if function in _TRANSFERS:
        ranks = group.ranks if peer is None else tuple(sorted({c10d.get_rank(), peer}))
        return Collective(function, ranks, name, peer="from any rank" if peer is None else f"{word} rank {peer}")
    call, *later = unfinished.get(name) or [Collective(function, group.ranks, name)]
    is_frames_own = call.name == function and not later
    return replace(call, peer=f"{word} rank {peer}") if peer is not None and is_frames_own else call


def _other_rank(variables: Mapping[str, Any], group: Group) -> tuple[str, int | None]:
    """The source or destination of a call. torch takes it as a global rank, or as a rank within the group."""
    for word, name in (("from", "src"), ("to", "dst")):
        if (within_group := variables.get(f"group_{name}")) is not None:
            return word, group.ranks[within_group]
        if variables.get(name) is not None:
            return word, int(variables[name])
    return "", None
