"""Whether a script may log its metrics by itself.

Such a script's first `log_metrics` call can come long after its tracker has logged the same name, with other steps or
values. A pruner cannot take back what it has seen, so we have to know beforehand, and can only look at the code.
A wrong yes leaves trials unpruned, and is reported.
"""

import zlib

from ddp_launcher.program.sources import imported_of
from ddp_launcher.protocol.rank import Assignment


def may_log_itself(assignment: Assignment) -> bool:
    sources, script = assignment.program.sources, assignment.program.script
    if b"ddp_launcher.integrations" in zlib.decompress(assignment.job.config):  # a callback's `_target_`
        return True
    texts = [
        script.source if script else b"",
        *(zlib.decompress(sources.files[path]) for path in imported_of(sources, "")),
    ]
    return any(b"ddp_launcher" in text and (b"log_metrics" in text or b"LogMetrics" in text) for text in texts)
