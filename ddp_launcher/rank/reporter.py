"""A rank's side of the connection to its supervisor."""

import contextlib
import json
import os
import pickle
import reprlib
import time
import traceback
from types import TracebackType
from typing import Any, TypeVar

from hydra.core.utils import JobReturn

from ddp_launcher.errors import JobError
from ddp_launcher.hydra_adapter.internals import hydra_state
from ddp_launcher.program import configs, pickling
from ddp_launcher.protocol import (
    Assignment,
    CallingCallbacks,
    Caution,
    GoingOn,
    Joining,
    Raised,
    Release,
    Resolved,
    Returned,
    TaskEnded,
    Value,
    Verdict,
)
from ddp_launcher.rank import cautions
from ddp_launcher.system.channel import Channel

# After its task, rank 0 waits for slower peers, which may still fail. Only so long: one may be waiting for rank 0.
_LINGER_S = 5
_LARGEST_JSON = 4096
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
        self.failed = False

    def joining(self) -> None:
        self._send(Joining(self._rank))

    def resolved(self, values: bytes) -> None:
        self._send(Resolved(values))

    def wait_for_resolved(self) -> bytes:
        return next(message.values for message in self._channel if isinstance(message, Resolved))

    def wait_for_peers(self, *, for_ever: bool = False) -> bool:
        """Whether they have all ended."""
        if for_ever:
            return any(isinstance(message, Release) for message in self._channel)
        return self._linger_for(Release) is not None

    def ask_for_verdict(self) -> Verdict | None:
        self._send(TaskEnded())
        return self._linger_for(Verdict)

    def calling_callbacks(self) -> None:
        self._send(CallingCallbacks())

    def _linger_for(self, kind: type[Message]) -> Message | None:
        self._linger_until = self._linger_until or time.monotonic() + _LINGER_S
        while kind not in self._heard and os.getpid() == self._pid:
            has_message = self._channel.connection.poll(max(0, self._linger_until - time.monotonic()))
            if not has_message or (message := self._channel.receive()) is None:
                break
            self._heard[type(message)] = message
        return self._heard.get(kind)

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
        return Returned(self._rank, False, Value(pickled, _text(value), _json(value)), config)

    def going_on(self, returned: Returned) -> None:
        self._send(GoingOn(returned))

    def returned(self, returned: Returned) -> None:
        self._send(returned)

    def caution(self, text: str) -> None:
        self._send(Caution(text))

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


def _text(value: object) -> str:
    shortener = reprlib.Repr()
    shortener.maxstring = shortener.maxother = 100
    return shortener.repr(value)


def _json(value: object) -> str | None:
    budget = _LARGEST_JSON

    def is_exact(item: Any) -> bool:
        nonlocal budget
        budget -= len(item) + 2 if type(item) is str else 8
        if budget < 0:
            return False
        if type(item) is dict:
            return all(type(key) is str and is_exact(key) and is_exact(entry) for key, entry in item.items())
        if type(item) is list:
            return all(map(is_exact, item))
        return item is None or type(item) in (bool, int, float, str)

    try:
        return json.dumps(value, allow_nan=False) if is_exact(value) else None
    except ValueError:
        return None
