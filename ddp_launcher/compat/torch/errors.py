"""Telling torch's errors apart, which is only possible by their text."""

import re
import traceback

# What gloo, NCCL and the store say when the other side has gone. NCCL says it some lines down, so the search goes on
# to the empty line that ends an exception's text in a traceback.
LOST_PEER = re.compile(
    r"(Dist\w*Error: |RuntimeError: .*(gloo|NCCL|c10d))(.|\n(?!\n)){0,2000}?(Connection (closed|reset|refused)"
    r"|Broken pipe|[Ss]ocket (closed|unexpectedly)|[Ff]ailed to recv|(Read|[Ww]rite|writev) (error )?\["
    r"|remote process exit|communicator was aborted)"
)
# What NCCL's watchdog says before it aborts a rank that has waited for too long.
WATCHDOG_TIMEOUT = re.compile(r"Watchdog caught collective operation timeout.*")
CPP_FRAME = re.compile(r"^(\[rank\d+\]: ?)?(frame #\d+: |#\d+ ).*\n?", re.MULTILINE)
CPP_REASON = re.compile(r"^  what\(\): +(.+)", re.MULTILINE)  # of the uncaught exception that has aborted a process
_DEVICE_ERROR = re.compile(r"\b(CUDA|HIP|NCCL)( driver)? (error|out of memory)")


def is_lost_peer(error: BaseException) -> bool:
    return bool(LOST_PEER.search(_text_of(error)))


def is_device_error(error: BaseException) -> bool:
    return bool(_DEVICE_ERROR.search(_text_of(error)))


def _text_of(error: BaseException) -> str:
    try:
        return traceback.format_exception_only(error)[0][:2000]
    except Exception:  # the exception is the user's, and may fail in any way
        return ""
