"""Runs one case as a job: `python app.py -m case=uneven_batches,slow_loader`."""

import os
import sys
from pathlib import Path

import deadlocks  # noqa: F401
import healthy  # noqa: F401
import hydra
import stalls  # noqa: F401
import torch.distributed as dist
from omegaconf import OmegaConf
from parts import CASES

OmegaConf.register_new_resolver("ranks", lambda name: CASES[name].ranks)


def touch_at_each_new_line(function, path):
    """The last time that any rank reached a new line of a case is the start of its hang, or a moment before."""
    seen = set()

    def trace(frame, event, argument):
        if frame.f_code.co_filename != function.__code__.co_filename:
            return None
        if frame.f_lineno not in seen:
            seen.add(frame.f_lineno)
            path.touch()
        return trace

    sys.settrace(trace)


@hydra.main(version_base="1.3", config_path=".", config_name="config")
def main(cfg):
    case = CASES[cfg.case]
    if not case.forms_own_group:
        dist.init_process_group("gloo")
    if cfg.timed:
        touch_at_each_new_line(case.function, Path("hang_started"))
    case.function(int(os.environ["RANK"]))


if __name__ == "__main__":
    main()
