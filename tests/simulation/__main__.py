"""Runs many schedules, or replays one with all its messages."""

import argparse
import logging
import sys
import time
from collections import Counter, defaultdict

from simulation.schedule import run_schedule

parser = argparse.ArgumentParser(prog="python -m simulation", description=__doc__)
parser.add_argument("schedules", type=int, nargs="?", default=1000)
parser.add_argument("--replay", type=int, metavar="SEED")
arguments = parser.parse_args()
logging.disable()
if arguments.replay is not None:
    run_schedule(arguments.replay, is_traced=True)
    sys.exit()

seen, failed = Counter(), defaultdict(list)
for seed in range(arguments.schedules):
    try:
        seen.update(run_schedule(seed))
    except Exception as error:
        failed[repr(error)].append(seed)
for kind, count in sorted(seen.items()):
    print(f"{count:8} {kind}")
for error, seeds in failed.items():
    print(f"{len(seeds)} failed with {error}. To replay one: PYTHONPATH=tests python -m simulation --replay {seeds[0]}")
print(
    f"{arguments.schedules} schedules, {sum(map(len, failed.values()))} failed, {time.process_time():.0f} CPU seconds"
)
sys.exit(bool(failed))
