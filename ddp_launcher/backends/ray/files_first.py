"""On a node without a shared disk, a job ends only when the driver has its files."""

from collections.abc import Callable
from pathlib import Path

from ddp_launcher.backends.ray.files import FileSender
from ddp_launcher.protocol import node as m
from ddp_launcher.system.threads import start_thread


class FilesFirst:
    """Passes a node's events on, but holds back an attempt's `Ended` until its files are sent.

    The clean exit of the node's last rank is held back too. A job whose ranks have all exited is done even if its node
    is then lost, and here that would lose its files.
    """

    def __init__(self, files: FileSender, pass_on: Callable[[m.FromNode], None]) -> None:
        self._files, self._pass_on = files, pass_on
        self._folders: dict[int | None, Path] = {}  # by attempt, as are the next two
        self._living_ranks: dict[int | None, int] = {}
        self._last_exits: dict[int, m.FromNode] = {}

    def note_command(self, envelope: m.ToNode) -> None:
        """Call it before the node gets the command. Raises OSError if the job's folder cannot be prepared."""
        attempt_id, command = envelope.attempt_id, envelope.command
        if isinstance(command, m.Prepare):
            self._folders[attempt_id] = Path(command.job.output_dir)
            self._living_ranks[attempt_id] = len(command.share.ranks)
        elif isinstance(command, m.Start) and (folder := self._folders.get(attempt_id)):
            self._files.start(attempt_id, folder, is_new_job=command.stamp.attempt == 1)

    def emit(self, envelope: m.FromNode) -> None:
        attempt_id, event = envelope.attempt_id, envelope.event
        if isinstance(event, m.Ended):
            start_thread(self._send_files_and_end, envelope)
            return
        if isinstance(event, m.Exited):
            self._living_ranks[attempt_id] -= 1
            if self._living_ranks[attempt_id] == 0 and event.code == 0:
                self._last_exits[attempt_id] = envelope
                return
        self._pass_on(envelope)

    def _send_files_and_end(self, ended: m.FromNode) -> None:
        try:
            self._files.finish(ended.attempt_id)
        except OSError as error:
            ended = m.FromNode(ended.attempt_id, m.Ended(f"its files cannot be sent to the driver: {error}"))
        self._folders.pop(ended.attempt_id, None)
        self._living_ranks.pop(ended.attempt_id, None)
        if last_exit := self._last_exits.pop(ended.attempt_id, None):
            self._pass_on(last_exit)
        self._pass_on(ended)
