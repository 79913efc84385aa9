"""A rank's process groups. torch's private names for them are used here alone."""

import contextlib
import functools
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from ddp_launcher.protocol.node import JobSpec
from ddp_launcher.rank import lease
from ddp_launcher.system.private_names import require


class Groups:
    def __init__(self, job: JobSpec, on_formed: Callable[[], None] = lambda: None) -> None:
        self._job, self._on_formed = job, on_formed
        self._kept: list[Any] = []
        self._backends: list[str] = []

    @property
    def were_formed(self) -> bool:
        return bool(self._backends)

    @property
    def may_use_nccl(self) -> bool:
        return bool(set(self._backends) - {"gloo"}) and bool(sys.modules["torch"].cuda.is_initialized())

    def patch(self, dist: ModuleType) -> None:
        """A DDP model that holds the last reference to a gloo group can deadlock when it is freed."""
        if not dist.is_available():
            return
        c10d = dist.distributed_c10d
        require("torch", c10d, "_new_process_group_helper")
        create = c10d._new_process_group_helper

        @functools.wraps(create)
        def keeping(*args: Any, **kwargs: Any) -> Any:
            created = create(*args, **kwargs)
            self._backends.append(str(args[3] if len(args) > 3 else kwargs.get("backend")))
            if self._backends[-1] != "nccl":  # one without gloo is safe to free, and holds GPU memory
                self._kept.append(created[0])
            self._on_formed()
            return created

        c10d._new_process_group_helper = keeping

    def form_default(self) -> None:
        if self._job.init_process_group:
            from ddp_launcher.compat.torch.group import form_group

            form_group(self._job.backend, lease.own_device)

    def leave_default(self) -> None:
        """The group that we formed. NCCL wants every rank to do this."""
        if self._job.init_process_group and (dist := sys.modules.get("torch.distributed")) and dist.is_initialized():
            dist.destroy_process_group()

    def abort_nccl(self) -> None:
        """Makes this rank's waiting NCCL collectives return. torch before 2.6 cannot, and the rank is killed later."""
        if self.may_use_nccl:
            with contextlib.suppress(Exception):
                sys.modules["torch.distributed.distributed_c10d"]._abort_process_group()

    def trained_alone(self) -> bool:
        """Whether this rank had a group and an optimizer, and took part in no collective. In doubt, no."""
        with contextlib.suppress(Exception):  # private names; without them there is only no warning
            state = sys.modules.get("accelerate.state")
            if self.were_formed and state and state.PartialState._shared_state.get("num_processes") == 1:
                return True
            if self._kept and len(self._kept) == len(self._backends):
                was_used = any(group._get_sequence_number_for_group() for group in self._kept)
                return not was_used and _was_made(sys.modules["torch.optim"].Optimizer)
        return False


def _was_made(optimizer: Any) -> bool:
    """torch marks an optimizer class's `step` when it makes the first of its kind."""
    return hasattr(optimizer.step, "hooked") or any(map(_was_made, optimizer.__subclasses__()))
