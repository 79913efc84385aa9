"""On a node without a shared disk, a job ends only when the driver has its files."""

from collections.abc import Callable

from ddp_launcher.protocol import node as m
from ddp_launcher.system.threads import start_thread


class FilesFirst:
    """Passes a node's events on, but holds back an attempt's `Ended` until its files are sent.

    The clean exit of the node's last rank is held back too. A job whose ranks have all exited is done even if its node
    is then lost, and here that would lose its files.
    """

    def __init__(self, send_files: Callable[[object], None], pass_on: Callable[[m.FromNode], None]) -> None:
        self._send_files, self._pass_on = send_files, pass_on
        self._living_ranks: dict[int | None, int] = {}  # by attempt
        self._last_exits: dict[int, m.FromNode] = {}

    def expect(self, attempt_id: int | None, ranks: int) -> None:
        self._living_ranks[attempt_id] = ranks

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
            self._send_files(ended.attempt_id)
        except OSError as error:
            ended = m.FromNode(ended.attempt_id, m.Ended(f"its files cannot be sent to the driver: {error}"))
        self._living_ranks.pop(ended.attempt_id, None)
        if last_exit := self._last_exits.pop(ended.attempt_id, None):
            self._pass_on(last_exit)
        self._pass_on(ended)
