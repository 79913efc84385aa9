"""The user's modules as they were when the sweep began, so that an edit reaches no waiting job."""

import contextlib
import importlib.util
import itertools
import linecache
import os
import re
import sys
import time
import zlib
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import CodeType

from ddp_launcher.compat.child_processes import replace_main_script
from ddp_launcher.program import own_code
from ddp_launcher.protocol.program import Sources

# A project may hold a data set, so the search is limited. A rank names any edited module that it missed.
_MOST_BYTES = 32 << 20
_MOST_FOLDERS = 2000
_MOST_ENTRIES, _MOST_ENTRIES_PER_FOLDER = 500_000, 50_000
_MOST_PACKAGES = 20  # in a folder without a module; more subfolders are probably classes of images, or runs
_ASSIGNMENT = re.compile(rb"environ\[[^\]\n]*\]\s*=(?!=)|(environ\.update|environ\.setdefault|putenv)\([^)]*")


def _captured_earlier() -> Sources | None:
    """The sources that this process imports in place of the files: in a Slurm allocation, those of the submission."""
    return next((finder.sources for finder in sys.meta_path if isinstance(finder, CapturedSources)), None)


def read_source(file: str) -> bytes:
    earlier = _captured_earlier()
    return zlib.decompress(earlier.files[file]) if earlier and file in earlier.files else Path(file).read_bytes()


def imported_files() -> list[str]:
    own = [module for module in list(sys.modules.values()) if not own_code.is_library(module)]
    return [os.path.abspath(path) for _, path in map(own_code.locate, own) if path and path.endswith(".py")]


def imported_of(sources: Sources, after: str) -> frozenset[str]:
    """Those of these files that this process has imported, `after` the module of that name, if any.

    In a forked rank, a look at all of torch's modules would take 20 ms.
    """
    names = list(itertools.takewhile(after.__ne__, reversed(sys.modules)))  # in one step, since threads may import
    modules = (sys.modules.get(name) for name in names if not name.startswith(own_code.OUR_PLUGIN))
    paths = (own_code.locate(module)[1] for module in modules if module is not None)
    return frozenset(os.path.normpath(path) for path in paths if path).intersection(sources.files)


def capture_sources() -> Sources:
    """The user's imported modules, then all that could be imported: only ranks import a config's `_target_`."""
    if earlier := _captured_earlier():
        return earlier
    files = imported_files()
    packages = [os.path.dirname(file) for file in files if file.endswith("__init__.py")]  # some are not on the path
    sources, size = Sources({}, time.time()), 0
    for file in itertools.chain(files, find_modules([*packages, *_own_folders(sys.path)])):
        with contextlib.suppress(OSError):
            if file not in sources.files and size + os.path.getsize(file) <= _MOST_BYTES:
                size += len(source := Path(file).read_bytes())
                sources.files[file] = zlib.compress(source, 1)
    return sources


def _own_folders(path: Sequence[object]) -> list[str]:
    folders = []
    for entry in path:
        with contextlib.suppress(OSError):  # a relative entry, after the working directory was deleted
            if isinstance(entry, str) and own_code.is_own_folder(folder := os.path.abspath(entry)):
                folders.append(folder)
    return folders


def find_modules(roots: list[str]) -> Iterator[str]:
    """The nearest first, and last those in a folder that looks like data."""
    waiting, unlikely, seen, entry_count = deque(roots), deque[str](), set[str](), 0
    while (waiting or unlikely) and len(seen) < _MOST_FOLDERS and entry_count < _MOST_ENTRIES:
        queue = waiting or unlikely
        folder = queue.popleft()
        if folder in seen or any(os.path.exists(os.path.join(folder, mark)) for mark in ("pyvenv.cfg", "conda-meta")):
            continue
        seen.add(folder)
        files, folders = [], []
        with contextlib.suppress(OSError), os.scandir(folder) as entries:
            for entry in itertools.islice(entries, _MOST_ENTRIES_PER_FOLDER):
                entry_count += 1
                if entry.name.endswith(".py"):
                    files.append(entry.path)
                elif entry.name.isidentifier() and entry.name not in (*own_code.CORE, "__pycache__") and entry.is_dir():
                    folders.append(entry.path)
        yield from files
        (waiting if files else queue if len(folders) <= _MOST_PACKAGES else unlikely).extend(folders)


def assigned_variables(sources: Sources, files: list[str]) -> frozenset[str]:
    """The environment variables that these files set by a literal name, whether or not those lines will run."""
    texts = (zlib.decompress(sources.files[file]) for file in files if file in sources.files)
    places = b" ".join(match[0] for text in texts for match in _ASSIGNMENT.finditer(text))
    return frozenset(map(bytes.decode, re.findall(rb"\b[A-Z][A-Z0-9_]+\b", places)))


def show_in_tracebacks(file: str, source: bytes) -> None:
    """`inspect.getsource` reads the same cache, and with it TorchScript and Triton. No time means never stale."""
    linecache.cache[file] = (len(source), None, importlib.util.decode_source(source).splitlines(keepends=True), file)


class CapturedSources:
    """A finder for sys.meta_path. It leaves alone every module whose file is still as it was."""

    def __init__(self, sources: Sources, warn: Callable[[str], object] = lambda text: None) -> None:
        self.sources, self._warn, self._created_at = sources, warn, time.time()
        self._names = {file.removesuffix(".py").removesuffix("/__init__").rpartition("/")[2] for file in sources.files}

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: object = None) -> ModuleSpec | None:
        last = name.rpartition(".")[2]
        tails = (f"{last}/__init__.py", f"{last}.py")
        candidates = [os.path.join(folder, tail) for folder in _own_folders(path or sys.path) for tail in tails]
        self._name_those_not_kept(candidates)
        if last not in self._names:
            return None
        others = (
            each for each in sys.meta_path if not isinstance(each, CapturedSources) and hasattr(each, "find_spec")
        )
        spec = next(filter(None, (finder.find_spec(name, path) for finder in others)), None)
        if spec and spec.origin:  # otherwise the file may have been deleted or renamed
            candidates = [os.path.abspath(spec.origin)]
        file = next((file for file in candidates if file in self.sources.files), "")
        if (source := self._source_if_changed(file)) is None:
            return spec
        return importlib.util.spec_from_file_location(name, file, loader=_Loader(name, file, source))

    def serve_main_script(self) -> None:
        """Call it in a process that `multiprocessing` has spawned."""
        replace_main_script(self._source_if_changed)

    def _source_if_changed(self, file: str) -> bytes | None:
        if file not in self.sources.files:
            return None
        source = zlib.decompress(self.sources.files[file])
        with contextlib.suppress(OSError):
            if Path(file).read_bytes() == source:
                return None
        self._warn(f"{file} has changed since the sweep began. Jobs go on running it as it was.")
        show_in_tracebacks(file, source)
        return source

    def _name_those_not_kept(self, files: list[str]) -> None:
        for file in files:
            with contextlib.suppress(OSError):
                # A file that is newer than this process is one that the job has generated.
                is_edited = self.sources.captured_at < os.path.getmtime(file) < self._created_at
                if is_edited and file not in self.sources.files:
                    self._warn(f"{file} could not be kept as it was when the sweep began. Later jobs run its new code.")


class _Loader(SourceFileLoader):
    def __init__(self, name: str, file: str, source: bytes) -> None:
        super().__init__(name, file)
        self._source = source

    def get_code(self, fullname: str) -> CodeType:
        return self.source_to_code(self._source, self.path)
