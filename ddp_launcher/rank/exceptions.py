"""An exception in the forms that the launcher can show, however broken the exception itself is."""

import contextlib
import os
import pickle
import traceback
from types import TracebackType

from ddp_launcher.compat.hydra import hydra_state
from ddp_launcher.errors import JobError
from ddp_launcher.program import pickling
from ddp_launcher.protocol.node import Raised
from ddp_launcher.protocol.program import Script
from ddp_launcher.rank import cautions

_OUR_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep


def describe_exception(error: BaseException, rank: int, script: Script | None) -> Raised:
    frames = _users_frames(error)
    return Raised(
        rank,
        _summary(error),
        _format_traceback(error, frames),
        _pickle(error, script),
        hint=_hint(error, script),
        frames=hydra_state.pack_traceback(frames),
    )


def _users_frames(error: BaseException) -> TracebackType | None:
    frames = error.__traceback__
    while frames and frames.tb_next and _is_ours(frames):
        frames = frames.tb_next
    return frames


def _is_ours(frames: TracebackType) -> bool:
    return frames.tb_frame.f_code.co_filename.startswith(_OUR_FOLDER)


def _format_traceback(error: BaseException, frames: TracebackType | None) -> str:
    if frames is None or (isinstance(error, JobError) and _is_ours(frames)):
        return ""  # our own message says it all
    return "".join(traceback.format_exception(type(error), error, frames))


def _summary(error: BaseException) -> str:
    name = type(error).__name__
    with contextlib.suppress(BaseException):  # `__str__` and `__repr__` are the user's code
        if isinstance(error, SystemExit):
            return f"called sys.exit({error.code!r})"
        if isinstance(error, JobError):
            return f"failed: {error}"
        lines = str(error).strip().split("\n")
        # `mp.spawn` puts its child's traceback into the message, and that ends with the cause.
        if message := lines[-1] if name == "ProcessRaisedException" else lines[0]:
            return f"raised {name}: {message[:500]}"
    return f"raised {name}"


def _hint(error: BaseException, script: Script | None) -> str:
    if isinstance(error, NameError) and script and isinstance(error.name, str) and error.name in script.launcher_only:
        return f"The script binds {error.name} under its `__main__` guard, which ranks do not run. {cautions.CURE}"
    return ""


def _pickle(error: BaseException, script: Script | None) -> bytes | None:
    """None unless the launcher can load the exception and print it."""
    if not isinstance(error, Exception):  # SystemExit and its kind would end the launcher, not the job
        return None
    with contextlib.suppress(BaseException):
        hydra_state.detach_job_return(error)
        pickled = pickling.dumps(error, script)
        if str(pickle.loads(pickled)) == str(error):
            return pickled
    return None
