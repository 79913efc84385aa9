"""Keeping track of a rank's process groups, through torch's private names."""

import contextlib
import functools
import os
import socket
import sys
import traceback
from collections.abc import Callable
from types import ModuleType
from typing import Any

from ddp_launcher.system.private_names import require
from ddp_launcher.system.process import open_files

_C10D = "torch.distributed.distributed_c10d"


class GroupHooks:
    def __init__(self, on_formed: Callable[[], None] = lambda: None) -> None:
        self._on_formed = on_formed
        self._backends: list[str] = []
        # A DDP model that holds the last reference to a gloo group can deadlock when it is freed.
        self._kept: list[Any] = []
        self._opened: set[tuple[int, int]] = set()  # while one of those groups formed
        self._has_aborted = False

    @property
    def were_formed(self) -> bool:
        return bool(self._backends)

    @property
    def may_use_nccl(self) -> bool:
        """This can change after a group has formed: Accelerate initialises CUDA only later."""
        return bool(set(self._backends) - {"gloo"}) and bool(sys.modules["torch"].cuda.is_initialized())

    def patch(self, dist: ModuleType) -> None:
        if not dist.is_available():
            return
        c10d = dist.distributed_c10d
        require("torch", c10d, "_new_process_group_helper")
        create = c10d._new_process_group_helper

        @functools.wraps(create)
        def create_and_note(*args: Any, **kwargs: Any) -> Any:
            before = open_files()
            created = create(*args, **kwargs)
            self._backends.append(str(args[3] if len(args) > 3 else kwargs.get("backend")))
            if self._backends[-1] != "nccl":  # a group without gloo is safe to free, and holds GPU memory
                self._kept.append(created[0])
                self._opened |= open_files() - before
            self._on_formed()
            return created

        c10d._new_process_group_helper = create_and_note

    def disconnect(self) -> None:
        """Make the collectives fail that this rank waits in or starts later. Any thread may call this."""
        if self.may_use_nccl:
            self._has_aborted = True
            with contextlib.suppress(Exception):  # torch before 2.6 has no abort, so the rank is killed later
                sys.modules[_C10D]._abort_process_group()
        for fd, _ in self._opened & open_files():
            with contextlib.suppress(OSError):
                _shut_down_if_gloos(fd)

    def follows_from_abort(self, error: BaseException) -> bool:
        """An abort makes torch forget all groups, so later calls complain of a missing group, not of a lost peer."""
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        return self._has_aborted and bool(frames) and frames[-1].f_globals.get("__name__") == _C10D

    def trained_alone(self) -> bool:
        """Whether this rank had a group and an optimizer, and took part in no collective. False if in doubt."""
        with contextlib.suppress(Exception):  # if these private names change, only a warning is lost
            state = sys.modules.get("accelerate.state")
            if self.were_formed and state and state.PartialState._shared_state.get("num_processes") == 1:
                return True
            if self._kept and len(self._kept) == len(self._backends):
                was_used = any(group._get_sequence_number_for_group() for group in self._kept)
                return not was_used and _has_instance(sys.modules["torch.optim"].Optimizer)
        return False


def _shut_down_if_gloos(fd: int) -> None:
    """torch has no call that makes a waiting gloo collective give up.

    Another thread may have opened a socket while the group formed. gloo sets a receive timeout on its connections,
    which Python's sockets and torch's store do not.
    """
    was_blocking = os.get_blocking(fd)
    connection = socket.socket(fileno=fd)
    try:
        os.set_blocking(fd, was_blocking)  # under `socket.setdefaulttimeout`, the line above changes it
        if any(connection.getsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, 16)):
            connection.shutdown(socket.SHUT_RDWR)
    finally:
        connection.detach()


def _has_instance(optimizer_class: Any) -> bool:
    """torch marks an optimizer class's `step` when it makes the first instance of that class."""
    return hasattr(optimizer_class.step, "hooked") or any(map(_has_instance, optimizer_class.__subclasses__()))
