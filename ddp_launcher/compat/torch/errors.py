"""Telling torch's errors apart, which is only possible by their text."""

import re
import traceback

# What gloo, NCCL and the store say when the other side has gone.
LOST_PEER = re.compile(
    r"(Dist\w*Error: |RuntimeError: .*(gloo|NCCL|c10d)).*(Connection (closed|reset|refused)|Broken pipe"
    r"|[Ss]ocket (closed|unexpectedly)|Failed to recv|(Read|[Ww]rite|writev) (error )?\[|remote process exited"
    r"|communicator was aborted)"
)


def is_lost_peer(error: BaseException) -> bool:
    try:
        return bool(LOST_PEER.search(traceback.format_exception_only(error)[0][:2000]))
    except Exception:  # the exception is the user's, and may fail in any way
        return False
