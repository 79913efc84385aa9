"""Turning a forked process into a rank with an interpreter of its own."""

import os
import pickle
import signal
import tempfile
from typing import NoReturn

from ddp_launcher.protocol.rank import Assignment, RankChannel
from ddp_launcher.system.process import HELD_SIGNALS


def exec_cold(assignment: Assignment, channel: RankChannel) -> NoReturn:
    signal.pthread_sigmask(signal.SIG_BLOCK, HELD_SIGNALS)
    with tempfile.TemporaryFile() as file:  # the file has no name, so a kill leaves nothing behind
        pickle.dump(assignment, file)
        file.seek(0)
        fds = (channel.fileno(), file.fileno())
        for fd in fds:
            os.set_inheritable(fd, True)
        command = [*assignment.cold_command, *map(str, fds)]
        os.execve(command[0], command, assignment.environment)
