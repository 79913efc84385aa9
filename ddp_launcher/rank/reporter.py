"""A rank's side of the connection to its supervisor."""

import contextlib
import os
import pickle
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from types import TracebackType
from typing import Any, TypeVar

from hydra.core.utils import JobReturn

from ddp_launcher.compat.hydra import hydra_state
from ddp_launcher.errors import JobError
from ddp_launcher.program import configs, pickling
from ddp_launcher.protocol.node import (
    CallingCallbacks,
    ContinueTrial,
    Joining,
    Metrics,
    Pruned,
    Raised,
    RankWarning,
    Release,
    Resolved,
    Returned,
    TaskEnded,
    Verdict,
)
from ddp_launcher.protocol.rank import Assignment, HangUp, Lagging, ProvisionalResult, WaitingForPruner
from ddp_launcher.rank import cautions
from ddp_launcher.rank.values import describe_value
from ddp_launcher.system.channel import Channel

# After its task, rank 0 waits for slower peers, which may still fail. Only so long: one may be waiting for rank 0.
_LINGER_S = 5
_LOOK_EVERY_S = 0.02
_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep

Message = TypeVar("Message")


class Reporter:
    def __init__(self, assignment: Assignment, channel: Channel) -> None:
        self._rank = assignment.rank
        self._script = assignment.program.script
        self._channel = channel
        self._pid = os.getpid()
        self._heard: dict[type, Any] = {}
        self._linger_until: float | None = None
        self._receiving = threading.Lock()
        self.failed = self.is_busy = False

    def joining(self) -> None:
        self._send(Joining(self._rank))

    def resolved(self, values: bytes) -> None:
        self._send(Resolved(values))

    def wait_for_resolved(self) -> bytes:
        resolved = self._wait_for(Resolved)
        assert resolved
        return resolved.values

    def wait_for_peers(self, *, for_ever: bool = False) -> bool:
        """Whether they have all ended."""
        return (self._wait_for(Release) if for_ever else self._linger_for(Release)) is not None

    def ask_for_verdict(self) -> Verdict | None:
        self._send(TaskEnded())
        return self._linger_for(Verdict)

    def calling_callbacks(self) -> None:
        self._send(CallingCallbacks())

    def metrics(self, metrics: Metrics) -> None:
        self._send(metrics)

    def wait_for_pruner(self, question: int, gives_up: Callable[[], bool]) -> bool:
        self._send(WaitingForPruner(question))
        while (answer := self._wait_for(ContinueTrial, gives_up)) and answer.answered < question:
            del self._heard[ContinueTrial]  # for an earlier question
        return answer is not None

    def pruned(self) -> None:
        self._send(Pruned(self._rank))

    def is_lagging(self) -> bool:
        return self._wait_for(Lagging, gives_up=lambda: True) is not None

    def wait_for_hang_up(self) -> bool:
        return self._wait_for(HangUp) is not None

    def _linger_for(self, kind: type[Message]) -> Message | None:
        deadline = self._linger_until = self._linger_until or time.monotonic() + _LINGER_S
        return self._wait_for(kind, lambda: time.monotonic() > deadline)

    def _wait_for(self, kind: type[Message], gives_up: Callable[[], bool] = lambda: False) -> Message | None:
        """Two threads may wait at once, and either may read what the other waits for."""
        while kind not in self._heard and type(None) not in self._heard and os.getpid() == self._pid:
            if self._channel.connection.poll(_LOOK_EVERY_S):
                with self._busy(), self._receiving:
                    if self._channel.connection.poll():
                        message = self._channel.receive()
                        self._heard[type(message)] = message
            elif gives_up():
                break
        return self._heard.get(kind)

    @contextlib.contextmanager
    def _busy(self) -> Iterator[None]:
        """No signal handler may raise in the middle of a message."""
        is_main = threading.current_thread() is threading.main_thread()
        self.is_busy |= is_main
        try:
            yield
        finally:
            self.is_busy &= not is_main

    def pack_result(self, result: JobReturn | None) -> Returned:
        """Only rank 0 has a `result`."""
        if result is None:
            return Returned(self._rank, formed_group=False)
        value = result.return_value
        try:
            pickled = pickling.dumps(value, self._script)
        except Exception as error:
            raise JobError(
                f"The task's return value, a {type(value).__name__}, cannot be pickled: {error}. "
                "Return plain data, such as a number or a dict."
            ) from None
        config = None
        with contextlib.suppress(Exception):  # the task may have put anything into its config
            config = None if result.cfg is None else configs.pack(result.cfg, self._script)
        return Returned(self._rank, False, describe_value(value, pickled), config)

    def going_on(self, returned: Returned) -> None:
        self._send(ProvisionalResult(returned))

    def returned(self, returned: Returned) -> None:
        self._send(returned)

    def caution(self, text: str) -> None:
        self._send(RankWarning(text))

    def raised(self, error: BaseException) -> None:
        if self.failed:
            return
        self.failed = True
        frames = _users_frames(error)
        is_ours = frames is None or (
            isinstance(error, JobError) and frames.tb_frame.f_code.co_filename.startswith(_OURS)
        )
        text = "" if is_ours else "".join(traceback.format_exception(type(error), error, frames))
        hint = ""
        if isinstance(error, NameError) and self._script and error.name in self._script.launcher_only:
            hint = f"The script binds {error.name} under its `__main__` guard, which ranks do not run. {cautions.CURE}"
        pickled = self._pickle_exception(error)
        self._send(
            Raised(self._rank, _summary(error), text, pickled, hint=hint, frames=hydra_state.pack_traceback(frames))
        )

    def _pickle_exception(self, error: BaseException) -> bytes | None:
        if not isinstance(error, Exception):  # SystemExit and its kind would end the launcher, not the job
            return None
        hydra_state.detach_job_return(error)
        with contextlib.suppress(Exception):
            pickled = pickling.dumps(error, self._script)
            if str(pickle.loads(pickled)) == str(error):
                return pickled
        return None

    def _send(self, message: object) -> None:
        if os.getpid() == self._pid:  # the task's forked children share the connection
            with self._busy():
                self._channel.send(message)


def _users_frames(error: BaseException) -> TracebackType | None:
    frames = error.__traceback__
    while frames and frames.tb_next and frames.tb_frame.f_code.co_filename.startswith(_OURS):
        frames = frames.tb_next
    return frames


def _summary(error: BaseException) -> str:
    if isinstance(error, SystemExit):
        return f"called sys.exit({error.code!r})"
    if isinstance(error, JobError):
        return f"failed: {error}"
    try:
        lines = str(error).strip().split("\n")
        # `mp.spawn` puts its child's traceback into the message, and that ends with the cause.
        message = lines[-1] if type(error).__name__ == "ProcessRaisedException" else lines[0]
    except Exception:
        message = ""
    return f"raised {type(error).__name__}" + (f": {message[:500]}" if message else "")
