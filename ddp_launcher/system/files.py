"""Reading and writing files that another process, perhaps on another host, may replace or read at any moment."""

import contextlib
import errno
import os
import stat
from pathlib import Path


def write_atomically(path: Path, data: bytes, *, is_private: bool = False) -> None:
    """After a crash of the machine too, the file holds either the old data or the new."""
    mode = 0o600 if is_private else 0o666
    unfinished = path.with_name(f"{path.name}.{os.urandom(4).hex()}.tmp")
    try:
        with open(unfinished, "wb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.write(data)
            file.flush()
            try:
                os.fsync(file.fileno())
            except OSError as error:
                if error.errno not in (errno.EINVAL, errno.ENOSYS, errno.EOPNOTSUPP):  # the file system cannot sync
                    raise
        os.replace(unfinished, path)
    except OSError:
        with contextlib.suppress(OSError):
            unfinished.unlink()
        raise


def is_public(path: str) -> bool:
    """Whether every user may read this file. A copy of any other file has to be private."""
    real = Path(os.path.realpath(path))
    try:
        return bool(real.stat().st_mode & stat.S_IROTH) and all(
            each.stat().st_mode & stat.S_IXOTH for each in real.parents
        )
    except OSError:
        return False


def read_latest(path: Path) -> bytes:
    """NFS gives ESTALE if another host replaces the file while we read. Opening it again finds the new file."""
    for _ in range(5):
        try:
            return path.read_bytes()
        except OSError as error:
            if error.errno != errno.ESTALE:
                raise
    return path.read_bytes()
