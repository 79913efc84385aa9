"""Keeping track of a rank's process groups, through torch's private names."""

import contextlib
import functools
import inspect
import os
import sys
import time
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import timedelta
from types import ModuleType
from typing import Any

from ddp_launcher.system import tcp
from ddp_launcher.system.extras import Extra, ExtraOff, off_on_error
from ddp_launcher.system.private_names import require
from ddp_launcher.system.process import open_files

C10D = "torch.distributed.distributed_c10d"
DEFAULT_TIMEOUT = timedelta(minutes=30)  # torch's, for gloo


@dataclass(frozen=True)
class Group:
    ranks: tuple[int, ...]
    timeout: timedelta
    formed_at_ns: int


class GroupHooks:
    def __init__(
        self, on_formed: Callable[[], None] = lambda: None, on_extra_off: Callable[[ExtraOff], None] = lambda off: None
    ) -> None:
        self._on_formed, self._on_extra_off = on_formed, on_extra_off
        self._backends: list[str] = []
        self.by_name: dict[str, Group] = {}
        # A DDP model that holds the last reference to a gloo group can deadlock when it is freed.
        self._kept: list[Any] = []
        self._connections: set[tuple[int, int]] = set()  # gloo's sockets, each as its descriptor and inode
        self._has_aborted = False
        self._was_used: dict[str, bool] = {}  # by group name: whether it has run a collective

    @property
    def were_formed(self) -> bool:
        return bool(self._backends)

    @property
    def may_use_nccl(self) -> bool:
        """This can change after a group has formed: Accelerate initialises CUDA only later."""
        return bool(set(self._backends) - {"gloo"}) and bool(sys.modules["torch"].cuda.is_initialized())

    def are_gloo_among(self, world_size: int) -> bool:
        """Whether all groups work through gloo, and have no other members than the job's `world_size` ranks."""
        is_gloo = all("gloo" in backend or backend == "undefined" for backend in self._backends)
        return is_gloo and not self.may_use_nccl and sys.modules[C10D].get_world_size() == world_size

    def patch(self, dist: ModuleType) -> None:
        if not dist.is_available():
            return
        c10d = dist.distributed_c10d
        require("torch", c10d, "_new_process_group_helper")
        create = c10d._new_process_group_helper

        @functools.wraps(create)
        def create_and_note(*args: Any, **kwargs: Any) -> Any:
            before = None
            with off_on_error(Extra.HANG_WATCH, self._on_extra_off):
                before = open_files()
            created = create(*args, **kwargs)
            self._backends.append(str(args[3] if len(args) > 3 else kwargs.get("backend")))
            if may_have_gloo := self._backends[-1] != "nccl":  # a group without gloo is safe to free, and holds VRAM
                self._kept.append(created[0])
            with off_on_error(Extra.HANG_WATCH, self._on_extra_off):
                if before is not None and may_have_gloo:
                    # Another thread may have opened a socket meanwhile. Only gloo sets a receive timeout on its own.
                    opened = open_files() - before
                    self._connections |= {(fd, inode) for fd, inode in opened if tcp.has_receive_timeout(fd)}
                arguments = inspect.signature(create).bind(*args, **kwargs).arguments
                self.by_name[arguments["group_name"]] = describe_group(arguments)
            self._on_formed()
            return created

        c10d._new_process_group_helper = create_and_note
        destroy = c10d.destroy_process_group

        @functools.wraps(destroy)
        def note_and_destroy(*args: Any, **kwargs: Any) -> Any:
            self._note_use()  # an NCCL group is not kept, so it cannot be asked later
            return destroy(*args, **kwargs)

        dist.destroy_process_group = c10d.destroy_process_group = note_and_destroy  # type: ignore[attr-defined]

    def disconnect(self) -> None:
        """Make the collectives fail that this rank waits in or starts later. Any thread may call this."""
        if self.may_use_nccl:
            self._has_aborted = True
            with contextlib.suppress(Exception):  # torch before 2.6 has no abort, so the rank is killed later
                sys.modules[C10D]._abort_process_group()
        for fd, inode in list(self._connections):  # torch has no call that makes a waiting gloo collective give up
            with contextlib.suppress(OSError):
                if os.fstat(fd).st_ino == inode:
                    tcp.shut_down(fd)

    def follows_from_abort(self, error: BaseException) -> bool:
        """An abort makes torch forget all groups, so later calls complain of a missing group, not of a lost peer."""
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        return self._has_aborted and bool(frames) and frames[-1].f_globals.get("__name__") == C10D

    def trained_alone(self) -> bool:
        """Whether this rank had a group and an optimizer, and took part in no collective. False if in doubt.

        NCCL's groups do not count `send` and `recv`, so the caller asks `recorder.has_seen_nccl` too.
        """
        with contextlib.suppress(Exception):  # if these private names change, only a warning is lost
            state = sys.modules.get("accelerate.state")
            if self.were_formed and state and state.PartialState._shared_state.get("num_processes") == 1:
                return True
            self._note_use()
            was_used = any(self._was_used.get(name, True) for name in {*self.by_name, *self._was_used})
            return bool(self.by_name) and not was_used and _has_instance(sys.modules["torch.optim"].Optimizer)
        return False

    def _note_use(self) -> None:
        with contextlib.suppress(Exception):  # a group that was not asked counts as used
            for group in [*self._kept, *sys.modules[C10D]._world.pg_map]:
                name = group.group_name  # after the default group is destroyed, names are given out again
                self._was_used[name] = self._was_used.get(name, False) or group._get_sequence_number_for_group() > 0


def describe_group(arguments: Mapping[str, Any]) -> Group:
    """Takes the arguments of `_new_process_group_helper`, by name. The default group lists no ranks."""
    ranks = arguments["global_ranks_in_group"] or range(arguments["group_size"])
    return Group(tuple(ranks), arguments.get("timeout") or DEFAULT_TIMEOUT, time.time_ns())


def _has_instance(optimizer_class: Any) -> bool:
    """torch marks an optimizer class's `step` when it makes the first instance of that class."""
    return hasattr(optimizer_class.step, "hooked") or any(map(_has_instance, optimizer_class.__subclasses__()))
