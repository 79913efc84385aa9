"""An empty job. The leader leaves its CPU time and its store traffic, from the sweep's start to its end."""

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
    def counting(key, place, data):
        COUNTS["messages"] += 1
        COUNTS["bytes"] += len(data)
        return function(key, place, data)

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
    from ddp_launcher.app.sweep import Sweep

    from ddp_launcher.backends.peers.key import Key

    Key.seal, Key.open, Sweep.launch = count(Key.seal), count(Key.open), measured(Sweep.launch)
    main()
