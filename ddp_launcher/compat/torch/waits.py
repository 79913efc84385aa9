"""Which collective a thread waits in, read from its innermost frame and from the flight recorder.

The recorder lacks `send`, `recv`, `new_group` and a broadcast's root, so those come from the frame's variables. Only
torch's frames are read so: before Python 3.13, `f_locals` makes a copy that keeps the tensors alive until the function
returns.
"""

import dis
import sys
import traceback
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from types import FrameType
from typing import Any

from ddp_launcher.compat.torch.group_hooks import C10D, Group, describe_group
from ddp_launcher.compat.torch.recorder import Entry
from ddp_launcher.protocol.watch import Collective

# Native calls in these modules wait for collectives: DDP's reducer, and the end of a backward pass.
_WAITING_MODULES = ("torch.distributed.", "torch.nn.parallel.", "torch.autograd")
# A functional collective, such as DTensor's, reaches its native wait through these.
_DISPATCHING_MODULES = ("torch._ops", "torch._library.")
# These wait for something that no collective need bring about: a future that Python code sets, or a remote call.
_MODULES_WITH_OTHER_WAITS = ("torch.futures", "torch.distributed.rpc")
_TRANSFERS = ("send", "recv", "isend", "irecv")
_START_TRANSFERS = frozenset({"isend", "irecv", "batch_isend_irecv"})
_HAVE_EQUAL_SIZES = ("all_reduce", "broadcast", "reduce")
_BETWEEN_NAME_AND_CALL = ("PRECALL", "PUSH_NULL")


@dataclass(frozen=True)
class Wait:
    collective: Collective
    timeout: timedelta  # after which torch raises, and the script may go on
    is_on_store: bool = False  # and not on gloo's connections


def oldest_of_each_group(entries: Sequence[Entry], groups: Mapping[str, Group]) -> dict[str, Collective]:
    """In the order in which they were entered. Groups that torch.distributed did not form are left out."""
    oldest: dict[str, Collective] = {}
    for entry in entries:
        if entry.group in groups:
            shapes = " and ".join(str(shape or "a scalar") for shape in entry.input_sizes)
            sizes = f"of {shapes}" if entry.name in _HAVE_EQUAL_SIZES else ""
            ranks = groups[entry.group].ranks
            oldest.setdefault(entry.group, Collective(entry.name, ranks, entry.group, sizes, number=entry.number))
    return oldest


def find_wait(frame: FrameType, pending: Mapping[str, Collective], groups: Mapping[str, Group]) -> Wait | None:
    """What the frame would be waiting in, if its thread is asleep. `pending` is from `oldest_of_each_group`."""
    while frame.f_back and str(frame.f_globals.get("__name__")).startswith(_DISPATCHING_MODULES):
        frame = frame.f_back
    module, function = str(frame.f_globals.get("__name__")), frame.f_code.co_name
    if module == C10D and (forming := _frame_that_forms_a_group(frame)):
        group = describe_group(forming.f_locals)
        return Wait(Collective("new_group", group.ranks), group.timeout, is_on_store=True)
    calls_wait = _calls_wait(frame)
    is_blocking_call = module == C10D and (calls_wait or function == "monitored_barrier")
    if is_blocking_call and (wait := _read_call(function, frame.f_locals, pending, groups)):
        return wait
    if module.startswith(_MODULES_WITH_OTHER_WAITS) or not (calls_wait or module.startswith(_WAITING_MODULES)):
        return None
    if pending:
        return Wait(next(iter(pending.values())), min(groups[name].timeout for name in pending))
    starts_transfers = module.startswith("torch.distributed.pipelining") or _START_TRANSFERS & {*frame.f_code.co_names}
    if calls_wait and starts_transfers:
        everyone = tuple(range(sys.modules[C10D].get_world_size()))
        shortest = min(group.timeout for group in groups.values())
        return Wait(Collective("isend or irecv", everyone, is_point_to_point=True), shortest)
    return None


def _frame_that_forms_a_group(frame: FrameType) -> FrameType | None:
    """Later versions of torch connect the group in a function that this one calls."""
    frames = (each for each, _ in traceback.walk_stack(frame))
    return next((each for each in frames if each.f_code.co_name == "_new_process_group_helper"), None)


def find_nccl_call(frame: FrameType, groups: Mapping[str, Group]) -> Collective | None:
    """The call that the frame is in. NCCL blocks there in a barrier, and while a group's first call connects it."""
    code = frame.f_code
    is_collective = "async_op" in code.co_varnames or code.co_name in _TRANSFERS
    if frame.f_globals.get("__name__") != C10D or not is_collective:
        return None
    wait = _read_call(code.co_name, frame.f_locals, {}, groups)
    return wait.collective if wait else None


def _read_call(
    function: str, variables: Mapping[str, Any], pending: Mapping[str, Collective], groups: Mapping[str, Group]
) -> Wait | None:
    c10d = sys.modules[C10D]
    name = (variables.get("group") or c10d.GroupMember.WORLD).group_name
    if (group := groups.get(name)) is None:
        return None
    timeout = variables.get("timeout") or group.timeout
    word, peer = _other_rank(variables, group)
    if function in _TRANSFERS:
        ranks = group.ranks if peer is None else tuple(sorted({c10d.get_rank(), peer}))
        words = "from any rank" if peer is None else f"{word} rank {peer}"
        return Wait(Collective(function, ranks, name, peer=words, is_point_to_point=True), timeout)
    collective = pending.get(name) or Collective(function, group.ranks, name)
    if peer is not None and collective.name == function:
        collective = replace(collective, peer=f"{word} rank {peer}")
    return Wait(collective, timeout)


def _other_rank(variables: Mapping[str, Any], group: Group) -> tuple[str, int | None]:
    """The source or destination of a call. torch takes it as a global rank, or as a rank within the group."""
    for word, name in (("from", "src"), ("to", "dst")):
        if (within_group := variables.get(f"group_{name}")) is not None:
            return word, group.ranks[within_group]
        if variables.get(name) is not None:
            return word, int(variables[name])
    return "", None


def _calls_wait(frame: FrameType) -> bool:
    """Whether the frame is in a call `something.wait()`. With an argument, that call would have a timeout."""
    *before, call = (
        each
        for each in dis.get_instructions(frame.f_code)
        if each.offset <= frame.f_lasti and (each.opname not in _BETWEEN_NAME_AND_CALL or each.offset == frame.f_lasti)
    )
    is_call = call.opname.startswith(("CALL", "PRECALL")) and call.arg == 0
    return is_call and before[-1].opname in ("LOAD_METHOD", "LOAD_ATTR") and before[-1].argval == "wait"
