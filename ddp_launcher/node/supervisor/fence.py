"""Keeping two attempts of a job out of one folder.

The leader cannot stop ranks on a node that it has lost. But if those ranks can write to the job's folder, their
supervisor can read the job's record, and the record shows a new attempt before that one starts.
"""

import contextlib
import json
import time
from pathlib import Path

from ddp_launcher.protocol.node import Stamp

_READ_EVERY_S = 0.5


def wait_until_superseded(stamp: Stamp) -> None:
    while True:
        time.sleep(_READ_EVERY_S)
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):  # this node may not share the folder
            if json.loads(Path(stamp.record_file).read_bytes())["started_at"] > stamp.started_at:
                return
