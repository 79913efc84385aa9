"""The variables that a fork server's imports read and wrote. When in doubt, a variable counts as read.

We cannot see what native code reads. So a variable also counts if it has a prefix such as `OMP_`, or if its name stands
among a loaded library's strings. A wrong guess only costs a cold start.
"""

import contextlib
import inspect
import mmap
import os
import random
import re
import struct
import sys
import traceback
import weakref
from collections.abc import Iterator

from ddp_launcher.settings.variables import is_read_early

# Libraries that walk the whole environment, with the prefix that they look for.
_KNOWN_WALKERS = {"tqdm": "TQDM_", "fsspec": "FSSPEC_"}

# The known libraries' native code holds thousands of strings, such as SEED and BATCH_SIZE, that are no variables.
# So it is searched only for names with one of these prefixes.
_OF_KNOWN_LIBRARIES = re.compile(
    r"(TORCH\w*|PYTORCH|ATEN|C10|CAFFE2|THP|LRU|KINETO|FBGEMM|MIMALLOC|TRITON|NUMPY|ARROW|JE_ARROW|RAYON|TOKENIZERS"
    r"|CUDA|CUBLAS\w*|CUDNN|CUFILE|NVIDIA|NVSHMEM|NCCL|HIP|ROCM|ROCBLAS|HSA|AMD|GPU|GLOO|UCC|UCX)_.*"
)


class Dependencies:
    def __init__(self, per_rank: frozenset[str]) -> None:
        self._per_rank = per_rank
        self._at_start = dict(os.environ)
        self._read: set[str] = set()
        self._prefixes: set[str] = set()
        self._unknown_native_code: set[bytes] = set()
        self.written: dict[str, str | None] = {}
        self.read_late: set[str] = set()  # read by the late imports alone
        self.unseeded: weakref.WeakSet[random.Random] = weakref.WeakSet()

    @contextlib.contextmanager
    def late_imports(self) -> Iterator[None]:
        """A cold rank has not made these imports when its task starts, so ranks do not get the variables they set."""
        read, written = set(self._read), dict(self.written)
        yield
        self.read_late |= self._read - read
        self.written = written

    @contextlib.contextmanager
    def unknown_import(self) -> Iterator[None]:
        before = _native_code()
        yield
        self._unknown_native_code |= _native_code() - before

    def note_read(self, name: str) -> None:
        self._read.add(name)

    def note_write(self, name: str, value: str | None) -> None:
        self.written[name] = value

    def note_walk(self) -> None:
        for frame, _ in traceback.walk_stack(inspect.currentframe()):
            package = frame.f_globals.get("__name__", "").partition(".")[0]
            if package in ("subprocess", "ctypes", "platform", "uuid"):  # a copy for a child process
                return
            if package != "ddp_launcher" and package not in sys.stdlib_module_names:
                self._prefixes.add(_KNOWN_WALKERS.get(package, ""))
                return

    def includes(self, name: str) -> bool:
        """Whether the imports may have read this variable."""
        if name in self._read or is_read_early(name) or name.startswith(tuple(self._prefixes)):
            return True
        # C's getenv cannot be watched, so look for the name among the strings of the loaded libraries.
        try:
            files = _native_code() if _OF_KNOWN_LIBRARIES.fullmatch(name) else self._unknown_native_code
        except OSError:  # a sandbox hides the list of loaded libraries
            return True
        return any(_holds_string(path, os.fsencode(name)) for path in files)

    def is_stale(self, name: str, value: str | None) -> bool:
        """Whether the imports read this variable with another value than the one that a rank's script now sets."""
        seen = (self._at_start.get(name), self.written.get(name, self._at_start.get(name)))
        is_too_late_anyway = name.startswith(("PYTHON", "LD_"))  # even a cold rank reads these before the script runs
        return name not in self._per_rank and not is_too_late_anyway and value not in seen and self.includes(name)


def _native_code() -> set[bytes]:
    with open("/proc/self/maps", "rb") as maps:
        files = {fields[5] for line in maps if len(fields := line.rstrip().split(None, 5)) == 6}
    return {path for path in files if b".so" in path and path[:1] == b"/"}


def _holds_string(path: bytes, name: bytes) -> bool:
    try:
        with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as image:
            position, end = _string_section(image)
            while (position := image.find(name + b"\0", position, end)) != -1:
                before = image[position - 1 : position]
                if not (before.isalnum() or before == b"_"):
                    return True
                position += 1
    except (OSError, ValueError):
        pass  # deleted since it was loaded, or no library after all
    return False


def _string_section(image: mmap.mmap) -> tuple[int, int]:
    """The span of .rodata in a 64-bit little-endian ELF file, else the whole file. In torch: 15 ms, not 400."""
    if image[:6] == b"\x7fELF\x02\x01":
        (table,) = struct.unpack_from("<Q", image, 0x28)
        entry_size, count, names_index = struct.unpack_from("<HHH", image, 0x3A)
        sections = [struct.unpack_from("<I20xQQ", image, table + i * entry_size) for i in range(count)]
        for name, offset, size in sections:
            start = sections[names_index][1] + name
            if image[start : start + 8] == b".rodata\0":
                return offset, offset + size
    return 0, len(image)
