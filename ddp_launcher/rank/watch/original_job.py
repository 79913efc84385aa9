"""In a rerun: keeping the task away from the original job's files.

The launcher points the config at the rerun's own folder. But a script may build the old path itself.
"""

import errno
import os
import sys
from collections.abc import Collection
from pathlib import Path
from typing import Any

from ddp_launcher.compat.torch.file_hooks import watch_native_io
from ddp_launcher.rank.watch.file_watch import absolute_path


def protect(original: str, inputs: Collection[str], job_folder: str) -> None:
    """`inputs` are the names in the `original` folder that were there before that job."""
    root, reruns = Path(original), Path(job_folder).resolve().parent

    def refuse_change(name: Any, dir_fd: int | None = -1) -> None:
        if isinstance(name, int) or not os.path.lexists(given := absolute_path(name, -1 if dir_fd is None else dir_fd)):
            return
        path = Path(given).resolve()
        is_of_job = path == root or (root in path.parents and path.relative_to(root).parts[0] not in inputs)
        if is_of_job and not path.is_relative_to(reruns):
            advice = "A rerun leaves the original job's files alone. Save into ${hydra:runtime.output_dir}"
            raise PermissionError(errno.EACCES, advice, given)

    def on_open(name: Any, flags: int) -> None:
        if flags & os.O_ACCMODE != os.O_RDONLY:
            refuse_change(name)

    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open":
            on_open(arguments[0], arguments[2])
        elif event == "os.rename":
            refuse_change(arguments[0], arguments[2])
            refuse_change(arguments[1], arguments[3])
        elif event == "os.remove":
            refuse_change(*arguments)

    sys.addaudithook(hook)
    watch_native_io(on_open)
