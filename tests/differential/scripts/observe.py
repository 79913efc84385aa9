"""Saving what a rank sees. The launcher's pass, which is no world of two, saves nothing."""

import json
import os
import sys
import time
from pathlib import Path

FOLDER = Path(os.environ["OBSERVATIONS"])
RANK = int(os.environ["RANK"])
IS_RANK = os.environ["WORLD_SIZE"] == "2"

if IS_RANK and "ddp_launcher.node.fork_server.forked" in sys.modules:
    (FOLDER / f"warm-{os.getpid()}").touch()


def see(**facts):
    if IS_RANK:
        with open(FOLDER / f"rank-{RANK}.jsonl", "a") as file:
            file.write(json.dumps(facts, default=repr) + "\n")


def tell(name, text=""):
    if IS_RANK:
        (FOLDER / f"{name}.new").write_text(text)
        (FOLDER / f"{name}.new").rename(FOLDER / name)


def hear(name):
    deadline = time.monotonic() + 60
    while not (FOLDER / name).exists():
        assert time.monotonic() < deadline, name
        time.sleep(0.01)
    return (FOLDER / name).read_text()


def differs_between_ranks(name, value):
    """For values that no two runs share."""
    tell(f"{name}-{RANK}", repr(value))
    return hear(f"{name}-{1 - RANK}") != repr(value)


def fail_on(rank):
    """Whether this rank is to fail now. It waits for the other, whose observations a failure would cut short."""
    if rank != RANK:
        tell("peer-is-done")
        return False
    hear("peer-is-done")
    return True
