"""An empty job. The leader saves the CPU time and the traffic of its `launch()`, with heartbeats counted in."""

import json
import os
import time
from pathlib import Path

import hydra

COUNTS = {"messages": 0, "bytes": 0}


@hydra.main(version_base="1.3")
def main(cfg):
    pass


def count(function):
    def counting(key, context, data):
        COUNTS["messages"] += 1
        COUNTS["bytes"] += len(data)
        return function(key, context, data)

    return counting


def measured(launch):
    def measuring(*args):
        COUNTS.update(messages=0, bytes=0)
        start = time.process_time()
        results = launch(*args)
        Path(os.environ["RESULTS"], "leader").write_text(json.dumps({**COUNTS, "cpu_s": time.process_time() - start}))
        return results

    return measuring


if __name__ == "__main__":
    from ddp_launcher.app.launch import HydraSweep
    from ddp_launcher.backends.peers.key import Key

    # Each message is sealed by its sender and opened by its receiver.
    Key.seal, Key.open = count(Key.seal), count(Key.open)
    HydraSweep.launch = measured(HydraSweep.launch)
    main()
