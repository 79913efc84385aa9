"""Sending a job's config between processes, and preparing it for the task."""

import contextlib
import os
import pickle
import re
import zlib
from collections.abc import Iterator

from omegaconf import DictConfig, flag_override

from ddp_launcher.program import pickling
from ddp_launcher.protocol.program import Script


def pack(config: DictConfig, script: Script | None) -> bytes:
    """A packed config takes 3 KB, against 90 KB as objects."""
    return zlib.compress(pickling.dumps(config, script), 1)


def unpack(packed: bytes) -> DictConfig:
    config: DictConfig = pickle.loads(zlib.decompress(packed))
    return config


def drop_hydra_node(config: DictConfig) -> DictConfig:
    """Turn a job's full config into the one that the task gets, in place."""
    with flag_override(config, ["readonly", "struct"], False):
        del config["hydra"]
    return config


def changes_directory(config: DictConfig) -> bool:
    """Unset, `hydra.job.chdir` means yes for an app that asks for Hydra 1.1's behaviour."""
    chdir = config.hydra.job.chdir
    return bool(chdir) if chdir is not None else str(config.hydra.runtime.get("version_base")) == "1.1"


@contextlib.contextmanager
def in_working_directory(config: DictConfig) -> Iterator[None]:
    """Change the working directory as `run_job` does around the task."""
    before = os.getcwd() if changes_directory(config) else None
    if before:
        os.chdir(config.hydra.runtime.output_dir)
    try:
        yield
    finally:
        if before:
            os.chdir(before)


def as_literal(text: str) -> str:
    """Escape resolved text, so that a config gives it back as it is."""
    return re.sub(r"(\\*)\$\{", lambda match: match[1] * 2 + "\\${", text)
