"""The user's config files as they were at submission, for a launcher that starts hours later.

They keep their own paths, so relative paths lead to the data as before. The code is in the sweep's archive.
"""

import importlib.resources
import logging
import os
import re
import shutil
import time
from collections import deque
from dataclasses import dataclass
from pathlib import Path

from omegaconf import DictConfig

from ddp_launcher.compat.hydra.search_path import before_each_file, redirect_sources
from ddp_launcher.errors import LauncherError
from ddp_launcher.program import own_code, sources
from ddp_launcher.system.files import is_public

log = logging.getLogger(__name__)

_MOST_BYTES = 32 << 20
_MOST_FOLDERS = 2000
_MOST_ENTRIES = 2000  # of each folder; one with more holds data
_NO_CONFIGS = ({"pyvenv.cfg"}, {"conda-meta"}, {"multirun.yaml", "0"}, {".hydra"}, {".ddp"})  # venvs, outputs
_UPWARDS = re.compile(rb"^\s*-.*?((?:\.\./)+[^\s@:'\"]*)", re.MULTILINE)  # in a defaults list


@dataclass(frozen=True)
class Snapshot:
    config_folders: dict[str, str]  # each entry of Hydra's search path -> the folder with its copy
    folder: Path  # holds those folders
    taken_at: float

    def restore(self) -> None:
        redirect_sources(self.config_folders)
        before_each_file(self._refuse_if_edited)

    def _refuse_if_edited(self, file: str) -> None:
        """Where the submission could not copy all configs, the copies hold links to the real ones."""
        real = Path(file).resolve()
        is_linked = Path(file).is_relative_to(self.folder) and not real.is_relative_to(self.folder.resolve())
        if is_linked and real.exists() and real.stat().st_mtime > self.taken_at:
            raise LauncherError(
                f"{real} has changed since the sweep was submitted, and the submission has no copy of it. "
                "Submit again with `hydra-ddp resume`. To have it copied, move it to a small folder of configs."
            )


def take_snapshot(config: DictConfig, folder: Path) -> Snapshot:
    modules, count, size = sources.capture_sources(), 0, 0
    folder.mkdir(parents=True, exist_ok=True)
    copies: dict[str, str] = {}
    for source in config.hydra.runtime.config_sources:
        if root := _own_folder(source.schema, source.path):
            copies[f"{source.schema}://{source.path}"] = str(copy := folder / f"{len(copies)}{root}")
            files = _find_configs(root, copy)
            above, folders_above = _find_configs_above(Path(root), files)
            files += above
            count, size = count + len(files), size + sum(os.path.getsize(file) for file in files)
            if size > _MOST_BYTES:
                raise LauncherError(
                    f"{root} holds over {_MOST_BYTES >> 20} MB of YAML files, which is too much to freeze. "
                    "Keep the configs in a folder of their own."
                )
            if not all(map(is_public, files)):
                folder.chmod(0o700)
            for file in files:
                (target := _mirrored(file, root, copy)).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(file, target)
            for real in folders_above:
                _link_the_rest(real, _mirrored(real, root, copy))
    size += sum(map(len, modules.files.values()))
    log.info(
        f"Jobs will run the project as it is now: {len(modules.files)} Python and {count} YAML file(s), "
        f"{size / 1000:.0f} KB. Data, other files and installed libraries are not copied."
    )
    return Snapshot(copies, folder, time.time())


def _mirrored(path: str | Path, root: str, copy: Path) -> Path:
    return Path(os.path.normpath(copy / os.path.relpath(path, root)))


def _find_configs_above(root: Path, files: list[str]) -> tuple[list[str], set[Path]]:
    """What defaults lists reach with `../`: the files, and the folders on the way to them."""
    found, folders, waiting = set[Path](), set[Path](), list(map(Path, files))
    while waiting:
        file = waiting.pop()
        for text in _UPWARDS.findall(file.read_bytes()):
            named = Path(os.path.normpath(file.parent / os.fsdecode(text)).removesuffix(".yaml"))  # or a group
            if not named.is_relative_to(root):
                new = set(filter(Path.is_file, [Path(f"{named}.yaml"), *named.glob("*.yaml")])) - found
                top = os.path.commonpath([root, named])
                folders.update(each for path in (root, *new) for each in path.parents if each.is_relative_to(top))
                found |= new
                waiting += new
    return sorted(map(str, found)), folders


def _link_the_rest(real: Path, mirror: Path) -> None:
    """An override or an interpolation may choose a config that no defaults list names."""
    for entry in os.scandir(real):
        if (entry.is_dir() or entry.name.endswith(".yaml")) and not os.path.lexists(mirror / entry.name):
            (mirror / entry.name).symlink_to(entry.path)


def _own_folder(scheme: str, path: str) -> str | None:
    try:
        folder = str(importlib.resources.files(path.replace("/", "."))) if scheme == "pkg" else path
    except (ImportError, TypeError, ValueError):  # Hydra goes without it too
        return None
    is_own = scheme == "file" or (scheme == "pkg" and not own_code.is_installed(folder) and path != "hydra.conf")
    return os.path.abspath(folder) if is_own and os.path.isdir(folder) else None


def _find_configs(root: str, copy: Path) -> list[str]:
    """Also makes the copy's folders. One that is too large or too far to search becomes a link to the real one."""
    files, waiting, searched = [], deque([root]), 0
    copy.parent.mkdir(parents=True, exist_ok=True)
    while waiting:
        folder = waiting.popleft()
        target = copy / os.path.relpath(folder, root)
        names = os.listdir(folder) if searched < _MOST_FOLDERS and os.access(folder, os.R_OK) else None
        has_no_configs = any(marks.issubset(names or ()) for marks in _NO_CONFIGS)
        if folder != root and (names is None or len(names) > _MOST_ENTRIES or has_no_configs):
            target.symlink_to(folder)
            continue
        searched += 1
        target.mkdir()
        paths = [os.path.join(folder, name) for name in sorted(names or ()) if not name.startswith(".")]
        files += [path for path in paths if path.endswith(".yaml") and os.path.isfile(path)]
        waiting += [path for path in paths if os.path.isdir(path) and not path.endswith("__pycache__")]
    return files
