"""The user's modules as they were when the sweep began, so that an edit reaches no waiting job."""

import contextlib
import importlib.util
import itertools
import linecache
import logging
import os
import sys
import zlib
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import CodeType

from ddp_launcher.program import own_code

log = logging.getLogger(__name__)

_MOST_BYTES = 32 << 20
_MOST_FOLDERS = 2000
_MOST_ENTRIES = 2000  # of each folder; one with more holds data
_MOST_PACKAGES = 20  # in a folder without a module; more are probably classes of images, or runs


def _captured_earlier() -> dict[str, bytes]:
    """The sources that this process imports in place of the files: in a Slurm allocation, those of the submission."""
    return next((finder.sources for finder in sys.meta_path if isinstance(finder, CapturedSources)), {})


def read_source(file: str) -> bytes:
    captured = _captured_earlier().get(file)
    return zlib.decompress(captured) if captured else Path(file).read_bytes()


def capture_sources() -> dict[str, bytes]:
    """The user's imported modules, then all that could be imported: only ranks import a config's `_target_`."""
    if earlier := _captured_earlier():
        return earlier
    own = [module for module in list(sys.modules.values()) if not own_code.is_library(module)]
    files = [location for _, location in map(own_code.locate, own) if location and location.endswith(".py")]
    packages = [os.path.dirname(file) for file in files if file.endswith("__init__.py")]  # some are not on the path
    roots = [os.path.abspath(entry) for entry in sys.path if isinstance(entry, str)]
    roots = [root for root in roots if own_code.is_own_folder(root)]
    sources: dict[str, bytes] = {}
    size = 0
    for file in itertools.chain(map(os.path.abspath, files), _find_modules([*packages, *roots])):
        with contextlib.suppress(OSError):
            if file not in sources:
                if (size := size + os.path.getsize(file)) > _MOST_BYTES:
                    log.warning(f"The project has over {_MOST_BYTES >> 20} MB of code. An edit may reach waiting jobs.")
                    break
                sources[file] = zlib.compress(Path(file).read_bytes(), 1)
    return sources


def _find_modules(roots: list[str]) -> Iterator[str]:
    """The nearest first, and last those in a folder that looks like data."""
    waiting, unlikely, seen = deque(roots), deque[str](), set[str]()
    while (waiting or unlikely) and len(seen) < _MOST_FOLDERS:
        source = waiting or unlikely
        if (folder := source.popleft()) in seen or os.path.exists(os.path.join(folder, "pyvenv.cfg")):
            continue
        seen.add(folder)
        files, folders = [], []
        with contextlib.suppress(OSError), os.scandir(folder) as entries:
            for entry in itertools.islice(entries, _MOST_ENTRIES):
                name = entry.name.removesuffix(".py")
                if not name.isidentifier() or name in own_code.CORE or name == "__pycache__":
                    continue
                if name != entry.name:
                    files.append(entry.path)
                elif entry.is_dir() and not os.path.isdir(os.path.join(entry.path, "conda-meta")):
                    folders.append(entry.path)
        yield from files
        (waiting if files else source if len(folders) <= _MOST_PACKAGES else unlikely).extend(folders)
    if waiting:
        log.warning(f"The project has over {_MOST_FOLDERS} folders. An edit deep in it may reach waiting jobs.")


def show_in_tracebacks(file: str, source: bytes) -> None:
    """`inspect.getsource` reads the same cache, and with it TorchScript and Triton. No time means never stale."""
    linecache.cache[file] = (len(source), None, importlib.util.decode_source(source).splitlines(keepends=True), file)


class CapturedSources:
    """A finder for sys.meta_path. It leaves alone every module whose file is still as it was."""

    def __init__(self, sources: dict[str, bytes], on_change: Callable[[str], None]) -> None:
        self.sources, self._on_change = sources, on_change
        self._names = {file.removesuffix(".py").removesuffix("/__init__").rpartition("/")[2] for file in sources}

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: object = None) -> ModuleSpec | None:
        last = name.rpartition(".")[2]
        if last not in self._names:
            return None
        others = (
            each for each in sys.meta_path if not isinstance(each, CapturedSources) and hasattr(each, "find_spec")
        )
        spec = next(filter(None, (finder.find_spec(name, path) for finder in others)), None)
        if spec and spec.origin:
            candidates = [spec.origin]
        else:  # it may have been deleted, or renamed
            tails = (f"{last}/__init__.py", f"{last}.py")
            candidates = [os.path.join(folder, tail) for folder in path or sys.path for tail in tails]
        file = next((file for file in map(os.path.abspath, candidates) if file in self.sources), None)
        if file is None:
            return spec
        source = zlib.decompress(self.sources[file])
        with contextlib.suppress(OSError):
            if Path(file).read_bytes() == source:
                return spec
        self._on_change(file)
        show_in_tracebacks(file, source)
        return importlib.util.spec_from_file_location(name, file, loader=_Loader(name, file, source))


class _Loader(SourceFileLoader):
    def __init__(self, name: str, file: str, source: bytes) -> None:
        super().__init__(name, file)
        self._source = source

    def get_code(self, fullname: str) -> CodeType:
        return self.source_to_code(self._source, self.path)
