"""The launcher's handle on one fork server process."""

import os
import signal
import subprocess
import threading

from ddp_launcher.errors import LauncherError
from ddp_launcher.protocol.fork_server import DependsOn, Fork, KillOrphans, Preload, Preloaded
from ddp_launcher.system import process
from ddp_launcher.system.channel import Channel
from ddp_launcher.system.threads import start_thread


class ForkServer:
    def __init__(self, environment: dict[str, str], path: list[str], cwd: str) -> None:
        self._channel, theirs = Channel.pair()
        self._requesting = threading.Lock()
        self._answers: dict[str, bool] = {}
        self._process: subprocess.Popen[bytes] | None = None
        self._spawned = threading.Event()
        self._last_words = ""
        self.is_alive = True
        command = process.python_command("ddp_launcher.node.fork_server.main", path)
        command += [str(theirs.fileno()), str(os.getpid())]
        self._parent = start_thread(self._run, command, environment, cwd, theirs)
        self._spawned.wait()

    def _run(self, command: list[str], environment: dict[str, str], cwd: str, theirs: Channel) -> None:
        """The fork server dies with this thread, so it lasts until the fork server's end."""
        try:
            # Its output is a pipe, as its ranks' will be: they inherit its sys.stdout.
            self._process = subprocess.Popen(
                command,
                env=environment,
                cwd=cwd,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        except OSError as error:
            self._last_words = f"could not start: {error}"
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
        self._last_words = f"{process.describe_exit(self._process.returncode)} {last_line.decode(errors='replace')}"

    def give_orders(self, orders: Preload) -> None:
        self._channel.send(orders)

    def preload(self, orders: Preload) -> Preloaded | str:
        """Wait for the imports. Gives their report, or how the fork server died."""
        with self._requesting:
            self.give_orders(orders)
            report: Preloaded | None = self._channel.receive()
        if report is None:
            self.close()
        return report or self._last_words.strip()

    def depends_on(self, name: str) -> bool:
        with self._requesting:
            if name not in self._answers:
                self._channel.send(DependsOn(name))
                self._answers[name] = self._channel.receive() is not False
            return self._answers[name]

    def fork_supervisor(self) -> tuple[int, Channel] | None:
        """Its process id and a connection to it, or None if the fork server is dead."""
        with self._requesting:
            ours, theirs = Channel.pair()
            self._channel.send(Fork())
            self._channel.send_channel(theirs)
            theirs.close()
            answer = self._channel.receive()
        if isinstance(answer, int):
            return answer, ours
        ours.close()
        if answer is not None:
            raise LauncherError(
                f"no process could be started for it: {answer.strerror}. "
                "Check `ulimit -u` and free memory, or lower hydra.launcher.n_jobs."
            )
        self.close()
        return None

    def kill_orphans(self, supervisor: int) -> None:
        with self._requesting:
            self._channel.send(KillOrphans(supervisor))
            self._channel.receive()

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
