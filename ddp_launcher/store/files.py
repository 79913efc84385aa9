"""Writing a file that another process may read at any moment."""

import os
from pathlib import Path


def write_atomically(path: Path, data: bytes) -> None:
    aside = path.with_name(path.name + ".tmp")
    try:
        aside.write_bytes(data)
        os.replace(aside, path)
    except OSError:
        aside.unlink(missing_ok=True)
        raise
