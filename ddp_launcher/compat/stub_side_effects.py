"""Keeping the launcher's pass through a script from holding a GPU, waiting for peers, or being recorded as a run."""

import contextlib
import functools
import inspect
import sys
import time
from collections.abc import Iterator
from types import FrameType, ModuleType
from typing import Any

from ddp_launcher.compat.import_hook import after_import
from ddp_launcher.compat.patching import replaced

# In torch.cuda and torch.accelerator. Which of them exist depends on the version.
_SELECTORS = {"set_device", "set_device_index", "set_device_idx"}
_CURRENT_DEVICE = {"current_device", "current_device_index", "current_device_idx"}


class _PrivateGroups:
    """Forms each group with gloo and this process alone, and tells the script the backend that it has asked for."""

    def __init__(self, dist: Any) -> None:
        self._dist, self._form, self._form_new = dist, dist.init_process_group, dist.new_group
        self._true_backend = dist.get_backend
        self._asked_for: dict[object, str | None] = {}  # by group

    def init_process_group(self, backend: str | None = None, *_: object, **__: object) -> None:
        self._form("gloo", store=self._dist.HashStore(), rank=0, world_size=1)
        self._asked_for[self._dist.group.WORLD] = backend

    def new_group(
        self, ranks: Any = None, timeout: Any = None, backend: str | None = None, *_: object, **__: object
    ) -> object:
        group = self._form_new(ranks, timeout, "gloo")
        self._asked_for[group] = backend or self._asked_for.get(self._dist.group.WORLD)
        return group

    def get_backend(self, group: object, caller: FrameType) -> object:
        is_torch_asking = str(caller.f_globals.get("__name__")).startswith("torch.")  # it would call into NCCL
        true_backend, asked_for = self._true_backend(group), self._asked_for.get(group or self._dist.group.WORLD)
        return self._dist.Backend(asked_for) if asked_for and not is_torch_asking else true_backend


@contextlib.contextmanager
def stubbed_side_effects() -> Iterator[None]:
    started_ms = int(time.time() * 1000)
    is_over = False

    def replace(owner: object, name: str, stand_in: Any) -> None:
        if not is_over:
            undo.enter_context(replaced(owner, name, functools.wraps(getattr(owner, name))(stand_in)))

    def keep_groups_private(dist: ModuleType) -> None:
        """Whatever group the script asks for, it gets one that needs no peer, port or GPU."""
        if not dist.is_available():
            return
        groups = _PrivateGroups(dist)
        for owner in (dist, dist.distributed_c10d, dist.device_mesh):  # the last has imported both by name
            replace(owner, "init_process_group", lambda *args, **options: groups.init_process_group(*args, **options))
            replace(owner, "new_group", lambda *args, **options: groups.new_group(*args, **options))
        replace(dist, "get_backend", lambda group=None: groups.get_backend(group, inspect.stack(0)[1].frame))

    def keep_device_unselected(module: ModuleType) -> None:
        """Selecting a device would make a CUDA context, which holds GPU memory for the whole sweep."""
        for name in _SELECTORS & vars(module).keys():
            replace(module, name, lambda *_, **__: None)
        for name in _CURRENT_DEVICE & vars(module).keys():
            replace(module, name, lambda: 0)

    def disable_wandb(wandb: ModuleType) -> None:
        start_run = wandb.init
        replace(wandb, "init", lambda *args, **options: start_run(*args, **{**options, "mode": "disabled"}))

    with contextlib.ExitStack() as undo:
        after_import("torch.distributed", keep_groups_private)
        after_import("torch.cuda", keep_device_unselected)
        after_import("torch.accelerator", keep_device_unselected)
        after_import("wandb", disable_wandb)
        try:
            yield
        finally:
            is_over = True
    # MLflow cannot be disabled. A run that started before the pass is one that the script has resumed, so it stays.
    if (mlflow := sys.modules.get("mlflow")) and (run := mlflow.active_run()) and run.info.start_time >= started_ms:
        mlflow.end_run()
        mlflow.delete_run(run.info.run_id)
