"""Running a sweep's command again in this process, on the sources in a file of `.ddp/code`.

A Slurm allocation does that, and `hydra-ddp rerun --saved-code` starts this module for it.
"""

import os
import sys
import time
import zlib
from pathlib import Path

from ddp_launcher.backends.base import Allocation
from ddp_launcher.compat.hydra import entry
from ddp_launcher.errors import LauncherError
from ddp_launcher.program.capture import whole_script
from ddp_launcher.program.script import run_as_main
from ddp_launcher.program.sources import CapturedSources
from ddp_launcher.protocol.program import Sources
from ddp_launcher.restart.invocation import Invocation, InvokedTask
from ddp_launcher.store.code import Manifest, read_code
from ddp_launcher.whole_script.launcher_pass import LauncherPass


def replay(archive: Path, manifest: Manifest | None = None, allocation: Allocation | None = None) -> None:
    """Without a `manifest`, the command is that of the first run which had this code."""
    files, first = read_code(archive)
    manifest = manifest or first
    if manifest.script is None:
        raise LauncherError("This sweep was not started by a script or module, so its code cannot be run again.")
    sys.orig_argv[:], sys.path[0] = manifest.command, manifest.first_path
    # The project may have moved since its code was first kept.
    here = {
        os.path.normpath(os.path.join(manifest.root, os.path.relpath(path, first.root))): text
        for path, text in files.items()
    }
    captured_at = allocation.submitted_at.timestamp() if allocation else time.time()
    sources = Sources({path: zlib.compress(source, 1) for path, source in here.items()}, captured_at)
    sys.meta_path.insert(0, CapturedSources(sources))
    script = whole_script(manifest.script, manifest.module, manifest.argv, manifest.cwd)
    if manifest.options is None:  # `python` has run the script
        entry.intercept(lambda _, task, run_hydra: run_hydra(InvokedTask(task, Invocation(allocation=allocation))))
        run_as_main(script)
    else:
        LauncherPass(script, manifest.options, allocation).run()


if __name__ == "__main__":
    try:
        replay(Path(sys.argv[1]))
    except LauncherError as error:
        sys.exit(str(error))
