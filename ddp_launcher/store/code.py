"""`.ddp/code`: each version of the user's code that the sweep has run, as a zip file named by its hash."""

import contextlib
import dataclasses
import hashlib
import io
import json
import logging
import os
import subprocess
import threading
import zipfile
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from ddp_launcher.store.record import JobRecord
from ddp_launcher.system.files import is_public, read_latest, write_atomically
from ddp_launcher.system.threads import start_thread

log = logging.getLogger(__name__)

MAIN = "__main__"
_MANIFEST = "manifest.json"
_GIT_TIMEOUT_S = 10
_MOST_FILES_FOR_GIT = 1000  # on one command line


@dataclass(frozen=True)
class CodeVersion:
    """Its fields go into each record."""

    code: str | None = None
    git_commit: str | None = None
    git_dirty: bool | None = None


@dataclass(frozen=True)
class Manifest:
    """How the code was started. See `protocol.program.Script` and `program.snapshot.Snapshot`."""

    root: str  # the script's folder. Files are compared by their paths from here, so a moved project keeps its hash.
    script: str | None
    module: str | None
    argv: list[str]
    cwd: str
    options: list[str] | None
    command: list[str]
    first_path: str

    def name_of(self, path: str) -> str:
        """The script has one name whichever it is, so that two scripts in one folder are different code."""
        return MAIN if path == self.script else os.path.relpath(path, self.root)


class SweepCode:
    """The version of this run's code. It is found in the background, so that no job waits for git."""

    def __init__(self, root: str, find: Callable[[], CodeVersion]) -> None:
        self.root, self._find = root, find  # see `Manifest.root`
        self._version = CodeVersion()
        self._thread: threading.Thread | None = None

    def start(self) -> None:
        self._thread = self._thread or start_thread(lambda: setattr(self, "_version", self._find()))

    def version(self, *, wait: bool = True) -> CodeVersion:
        if wait and self._thread:
            self._thread.join()
        return self._version

    def stamp(self, record: JobRecord, *, wait: bool) -> None:
        record.code, record.git_commit, record.git_dirty = dataclasses.astuple(self.version(wait=wait))


def keep_code(sweep_dir: Path, compressed: Mapping[str, bytes], manifest: Manifest, *, ask_git: bool) -> CodeVersion:
    """Takes the sources by absolute path. It waits for git and the disk, so call it in the background."""
    holds_project = Path(manifest.root).is_relative_to(sweep_dir)
    files = {  # without the copies of their code that jobs have saved
        path: zlib.decompress(source)
        for path, source in sorted(compressed.items())
        if holds_project or not Path(path).is_relative_to(sweep_dir)
    }
    digests = sorted((manifest.name_of(path), hashlib.sha256(source).hexdigest()) for path, source in files.items())
    code = hashlib.sha256(json.dumps(digests).encode()).hexdigest()[:12]
    version = CodeVersion(code, *(_git_state(manifest.root, list(files)) if ask_git else (None, None)))
    try:
        (path := code_file(sweep_dir, code)).parent.mkdir(exist_ok=True)
        if not path.exists():
            write_atomically(path, _zip(files, manifest), is_private=not all(map(is_public, files)))
        write_atomically(_latest_file(sweep_dir), json.dumps(dataclasses.asdict(version)).encode())
    except OSError as error:
        log.warning(f"The code of this sweep cannot be kept in {sweep_dir}: {error.strerror}.")
    return version


def latest_version(sweep_dir: Path) -> CodeVersion:
    with contextlib.suppress(OSError, ValueError, TypeError):
        return CodeVersion(**json.loads(read_latest(_latest_file(sweep_dir))))
    return CodeVersion()


def code_file(sweep_dir: Path, code: str) -> Path:
    return sweep_dir / ".ddp" / "code" / f"{code}.zip"


def read_code(path: Path) -> tuple[dict[str, bytes], Manifest]:
    """The sources by absolute path."""
    with zipfile.ZipFile(path) as archive:
        files = {f"/{name}": archive.read(name) for name in archive.namelist() if name != _MANIFEST}
        return files, Manifest(**json.loads(archive.read(_MANIFEST)))


def _latest_file(sweep_dir: Path) -> Path:
    return sweep_dir / ".ddp" / "code" / "latest.json"


def _zip(files: Mapping[str, bytes], manifest: Manifest) -> bytes:
    with zipfile.ZipFile(data := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(_MANIFEST, json.dumps(dataclasses.asdict(manifest)))
        for path, source in files.items():
            with contextlib.suppress(UnicodeEncodeError):  # no module has such a name
                archive.writestr(path.lstrip("/"), source)
    return data.getvalue()


def _git_state(root: str, files: list[str]) -> tuple[str | None, bool | None]:
    """The tree is dirty if a tracked file has changed, or a source is untracked. Untracked outputs do not count."""

    def git(*words: str) -> str:
        command = ["git", "--no-optional-locks", "--literal-pathspecs", "-C", root, *words]
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_GIT_TIMEOUT_S, check=True
        )
        return os.fsdecode(done.stdout)

    try:
        top, commit = git("rev-parse", "--show-toplevel", "HEAD").splitlines()
        own = [path for path in map(os.path.realpath, files) if path.startswith(top + os.sep)][:_MOST_FILES_FOR_GIT]
        untracked = git("ls-files", "--others", "--exclude-standard", "--", *own) if own else ""
        return commit, bool(untracked or git("status", "--porcelain", "--untracked-files=no"))
    except (OSError, ValueError, subprocess.SubprocessError):  # no git, or no repository
        return None, None
