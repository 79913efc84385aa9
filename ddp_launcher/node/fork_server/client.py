"""The launcher's handle on one fork server process."""

import os
import signal
import subprocess
import threading
from dataclasses import dataclass
from typing import Any, TypeVar

from ddp_launcher.errors import LauncherError
from ddp_launcher.protocol import fork_server as m
from ddp_launcher.protocol.program import Libraries
from ddp_launcher.system import process
from ddp_launcher.system.channel import Channel
from ddp_launcher.system.threads import start_thread

Answer = TypeVar("Answer", bound=m.FromForkServer)


@dataclass(frozen=True)
class ProcessSetup:
    """All that is fixed about a fork server before its first import."""

    environment: dict[str, str]
    path: list[str]
    cwd: str
    configure: m.Configure


class ForkServer:
    def __init__(self, setup: ProcessSetup) -> None:
        self._channel, theirs = Channel[m.ToForkServer, m.FromForkServer].pair()
        self._requesting = threading.Lock()
        self._depends_on: dict[str, bool] = {}
        self._process: subprocess.Popen[bytes] | None = None
        self._spawned = threading.Event()
        self._cause_of_death = ""
        self.is_alive = True
        command = process.python_command("ddp_launcher.node.fork_server.main", setup.path)
        self._parent = start_thread(self._run, [*command, str(theirs.fileno()), str(os.getpid())], setup, theirs)
        self._spawned.wait()
        self._channel.send(setup.configure)

    def _run(self, command: list[str], setup: ProcessSetup, theirs: Channel[Any, Any]) -> None:
        """Linux kills the fork server when the thread that started it ends, so this thread waits for its exit."""
        try:
            # Ranks inherit the fork server's sys.stdout, so it has to be set up for a pipe, like their own output.
            self._process = subprocess.Popen(
                command,
                env=setup.environment,
                cwd=setup.cwd,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        except OSError as error:
            self._cause_of_death = f"could not start: {error}"
            self.is_alive = False
            return
        finally:
            theirs.close()
            self._spawned.set()
        with self._process:
            last_line = b""
            for line in self._process.stdout or ():
                last_line = line.strip() or last_line
            self.is_alive = False
        self._cause_of_death = f"{process.describe_exit(self._process.returncode)} {last_line.decode(errors='replace')}"

    def import_early(self, libraries: Libraries) -> None:
        self._channel.send(m.ImportEarly(libraries))

    def preload(self, libraries: Libraries | None) -> m.Preloaded | str:
        """Wait for the imports. Returns their report, or how the fork server died."""
        return self._ask(m.Preload(libraries), m.Preloaded) or self._cause_of_death.strip()

    def depends_on(self, name: str) -> bool:
        if name not in self._depends_on:
            answer = self._ask(m.DependsOn(name), m.Dependence)
            self._depends_on[name] = answer is None or answer.was_read
        return self._depends_on[name]

    def fork_supervisor(self) -> tuple[int, Channel[Any, Any]] | None:
        """The supervisor's process id and a channel to it, or None if the fork server is dead."""
        ours, theirs = Channel[Any, Any].pair()
        answer = self._ask(m.Fork(), m.Forked, attached=theirs)
        if answer and isinstance(answer.pid_or_error, int):
            return answer.pid_or_error, ours
        ours.close()
        if answer:
            raise LauncherError(
                f"no process could be started for it: {answer.pid_or_error}. "
                "Check `ulimit -u` and free memory, or lower hydra.launcher.n_jobs."
            )
        return None

    def kill_orphans(self, supervisor: int) -> None:
        self._ask(m.KillOrphans(supervisor), m.OrphansKilled)

    def _ask(
        self, request: m.ToForkServer, kind: type[Answer], attached: Channel[Any, Any] | None = None
    ) -> Answer | None:
        """None if the fork server is dead."""
        with self._requesting:
            self._channel.send(request)
            if attached:
                self._channel.send_channel(attached)
                attached.close()
            answer = self._channel.receive()
        if answer is None:
            self.close()
        assert answer is None or isinstance(answer, kind), answer
        return answer

    def resume_if_stopped(self) -> None:
        if self._process and self.is_alive:
            process.resume_if_stopped(self._process.pid)

    def close(self) -> None:
        """Running supervisors and their ranks are not affected."""
        if self._process and self._process.returncode is None:
            process.send_signal(-self._process.pid, signal.SIGKILL)
        self.is_alive = False
        self._parent.join(5)
        with self._requesting:
            self._channel.close()
