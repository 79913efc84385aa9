"""What `resume` and `rerun` share: checking the user's overrides, and starting a sweep's own command again."""

import os
import shutil
import sys
from collections.abc import Mapping
from typing import NoReturn

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException

from ddp_launcher.app import surroundings
from ddp_launcher.backends.peers.engines import is_from_shell


def parse_override(text: str) -> Override | None:
    """None if the text is no override."""
    try:
        return OverridesParser.create().parse_override(text) if "=" in text or text.startswith("~") else None
    except HydraException:
        return None


def current_engine() -> str | None:
    return surroundings.find_engine(os.environ, is_from_shell())


def with_working_python(command: list[str]) -> list[str]:
    """The sweep's own Python, or ours if that one is gone, as on another machine."""
    return [command[0] if os.path.isabs(command[0]) and shutil.which(command[0]) else sys.executable, *command[1:]]


def start(command: list[str], cwd: str, variables: Mapping[str, str]) -> NoReturn:
    """This process becomes the launcher, so an engine such as mpirun keeps its task, and signals reach the sweep."""
    sys.stdout.flush()
    os.chdir(cwd)
    os.execve(command[0], command, {**os.environ, "PWD": os.getcwd(), **variables})
