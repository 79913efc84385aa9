"""Reading the Python stacks of a rank that does not answer, as when a C call holds the GIL. It needs Linux's /proc.

`faulthandler` reads stacks without the GIL, and crashes about once in 1,500 times if they change meanwhile. So it is
used only on a rank whose Python code stands still.
"""

import contextlib
import faulthandler
import os
import re
import signal
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from ddp_launcher.system.process import IS_LINUX, create_memory_file, send_signal, set_name

_LISTENER_NAME = "ddp-listener"
_DUMP_FILE = "ddp-stacks"
_SIGNAL = signal.SIGURG  # it does nothing to a process that has no handler yet, and scripts have no use for it
_DUMP_WAIT_S = 0.5
_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)


def allow_dumps() -> None:
    """Called in a rank. The dump goes to a file in memory, so that it does not count as the rank's output."""
    if IS_LINUX:
        faulthandler.register(_SIGNAL, file=create_memory_file(_DUMP_FILE), all_threads=True)


def become_listener() -> None:
    """Called on the listener's thread, so that the supervisor can find it and send it the signal."""
    set_name(_LISTENER_NAME)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {_SIGNAL})


def state_of(pid: int) -> str:
    """The main thread's state in proc(5): R runs, S sleeps, D waits for a disk or a driver, and T is suspended."""
    try:
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[0].decode()
    except (OSError, IndexError):
        return ""


def listener_of(pid: int) -> int | None:
    """The id of the rank's listener thread, which starts once the script is loaded."""
    names = _read_each(f"/proc/{pid}/task", lambda task: (task / "comm").read_text(errors="replace").strip())
    return next((int(task.name) for task, name in names if name == _LISTENER_NAME), None)


def dump_main_stack(pid: int, thread_id: int) -> list[tuple[str, int, str]]:
    """File, line and function of each frame, outermost first. Empty if the rank gives no dump.

    Linux hands the signal to the thread with this id. If that is the listener, no call of the script is interrupted.
    """
    with contextlib.suppress(OSError, StopIteration):
        path = next(fd for fd, target in _read_each(f"/proc/{pid}/fd", os.readlink) if _DUMP_FILE in target)
        with path.open("rb") as file:
            file.seek(0, os.SEEK_END)
            send_signal(thread_id, _SIGNAL)
            dump, deadline = b"", time.monotonic() + _DUMP_WAIT_S
            while time.monotonic() < deadline:
                time.sleep(0.05)
                if not (piece := file.read()) and dump:
                    break
                dump += piece
        main_thread = dump.decode("unicode_escape").rpartition("\n\n")[2]  # threads come newest first
        return [(name, int(line), function) for name, line, function in reversed(_FRAME.findall(main_thread))]
    return []


def _read_each(folder: str, read: Callable[[Path], str]) -> Iterator[tuple[Path, str]]:
    """Entries of /proc may go away at any moment."""
    with contextlib.suppress(OSError):
        for path in Path(folder).iterdir():
            with contextlib.suppress(OSError):
                yield path, read(path)
