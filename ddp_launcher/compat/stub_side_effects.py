"""Keeping the launcher's pass through a script from holding a GPU, waiting for peers, or being recorded as a run."""

import contextlib
import functools
import sys
import time
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from ddp_launcher.system.import_hook import after_import
from ddp_launcher.system.patching import replaced


@contextlib.contextmanager
def stubbed_side_effects() -> Iterator[None]:
    started_ms = int(time.time() * 1000)
    is_over = False

    def replace(owner: object, name: str, stand_in: Any) -> None:
        if not is_over:
            undo.enter_context(replaced(owner, name, functools.wraps(getattr(owner, name))(stand_in)))

    def keep_groups_private(dist: ModuleType) -> None:
        """Whatever group the script asks for, it gets one that needs no peer, port or GPU."""
        if dist.is_available():
            form = dist.init_process_group
            for owner in (dist, dist.distributed_c10d):
                replace(
                    owner,
                    "init_process_group",
                    lambda *_, **__: form("gloo", store=dist.HashStore(), rank=0, world_size=1),
                )

    def disable_wandb(wandb: ModuleType) -> None:
        start_run = wandb.init
        replace(wandb, "init", lambda *args, **options: start_run(*args, **{**options, "mode": "disabled"}))

    with contextlib.ExitStack() as undo:
        after_import("torch.distributed", keep_groups_private)
        # Selecting a device would make a CUDA context, which holds GPU memory for the whole sweep.
        after_import("torch.cuda", lambda cuda: replace(cuda, "set_device", lambda device: None))
        after_import("wandb", disable_wandb)
        try:
            yield
        finally:
            is_over = True
    # MLflow cannot be disabled. A run that started before the pass is one that the script has resumed, so it stays.
    if (mlflow := sys.modules.get("mlflow")) and (run := mlflow.active_run()) and run.info.start_time >= started_ms:
        mlflow.end_run()
        mlflow.delete_run(run.info.run_id)
