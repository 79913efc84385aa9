"""What `hydra-ddp rerun --saved-code` starts: the sweep's command, on the sources in a file of `.ddp/code`."""

import sys
import time
import zlib
from pathlib import Path

from ddp_launcher.app.replay import replay
from ddp_launcher.errors import LauncherError
from ddp_launcher.program.capture import whole_script
from ddp_launcher.program.sources import CapturedSources
from ddp_launcher.protocol.program import Sources
from ddp_launcher.store.code import read_code


def main(archive: Path) -> None:
    files, manifest = read_code(archive)
    if manifest.script is None:
        raise LauncherError("This sweep was not started by a script or module, so its code cannot be run again.")
    sys.orig_argv[:], sys.path[0] = manifest.command, manifest.first_path
    sources = Sources({path: zlib.compress(source, 1) for path, source in files.items()}, time.time())
    sys.meta_path.insert(0, CapturedSources(sources))
    replay(whole_script(manifest.script, manifest.module, manifest.argv, manifest.cwd), manifest.options)


if __name__ == "__main__":
    try:
        main(Path(sys.argv[1]))
    except LauncherError as error:
        sys.exit(str(error))
