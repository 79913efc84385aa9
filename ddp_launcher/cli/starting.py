"""What `resume` and `rerun` share: checking the user's overrides, and starting a sweep's own command again."""

import os
import shutil
import sys
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import NoReturn

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException

from ddp_launcher.backends.peers.engines import is_from_shell
from ddp_launcher.restart import surroundings
from ddp_launcher.store.code import code_file, latest_version, read_code
from ddp_launcher.store.sweep_info import SweepInfo


def parse_override(text: str) -> Override | None:
    """None if the text is no override."""
    try:
        return OverridesParser.create().parse_override(text) if "=" in text or text.startswith("~") else None
    except HydraException:
        return None


def current_engine() -> surroundings.Engine | None:
    return surroundings.find_engine(os.environ, is_from_shell())


def with_working_python(command: list[str]) -> list[str]:
    """The sweep's own Python, or ours if that one is gone, as on another machine."""
    return [command[0] if os.path.isabs(command[0]) and shutil.which(command[0]) else sys.executable, *command[1:]]


def copy_of_project(sweep_dir: Path, info: SweepInfo) -> Path | None:
    """A copy in which the user stands, or with which the sweep's folder has come. Its code may be the one they mean."""
    try:
        script = Path(read_code(code_file(sweep_dir, str(latest_version(sweep_dir).code)))[1].script or "")
    except (OSError, zipfile.BadZipFile):
        return None
    if Path.cwd() == Path(info.cwd).resolve() or not (script.is_relative_to(info.cwd) and script.exists()):
        return None
    has_moved = not (info.sweep_dir and Path(info.sweep_dir).resolve() == sweep_dir.resolve())
    for place in (Path.cwd(), *(sweep_dir.parents if has_moved else ())):
        if (copy := place / script.relative_to(info.cwd)).is_file() and not copy.samefile(script):
            return place
    return None


def start(command: list[str], cwd: str, variables: Mapping[str, str]) -> NoReturn:
    """This process becomes the launcher, so an engine such as mpirun keeps its task, and signals reach the sweep."""
    sys.stdout.flush()
    os.chdir(cwd)
    os.execve(command[0], command, {**os.environ, "PWD": os.getcwd(), **variables})
