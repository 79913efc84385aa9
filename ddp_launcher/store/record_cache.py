"""Reading a running sweep's records again and again, from another process."""

import contextlib
import os
from pathlib import Path

from ddp_launcher.lifecycle import JobStatus
from ddp_launcher.store.record import JobRecord, jobs_dir
from ddp_launcher.store.records import read_record


class RecordCache:
    """Parses only the files that have changed."""

    def __init__(self, sweep_dir: Path) -> None:
        self._dir = jobs_dir(sweep_dir)
        self._files: dict[str, tuple[object, JobRecord | None]] = {}  # by name: the file's version, and its record

    def read(self) -> list[JobRecord]:
        """All undamaged records, in job order. A record whose file has not changed is the same object as before."""
        before, self._files = self._files, {}
        # A task may empty its sweep's folder, and a sweep that starts removes the records of jobs that never ran.
        with contextlib.suppress(FileNotFoundError), os.scandir(self._dir) as entries:
            for entry in entries:
                if entry.name.endswith(".json"):
                    with contextlib.suppress(OSError):
                        self._files[entry.name] = _read_if_changed(entry, *before.get(entry.name, (None, None)))
        return sorted((record for _, record in self._files.values() if record), key=lambda record: record.job)


def _read_if_changed(
    entry: os.DirEntry[str], old_version: object, record: JobRecord | None
) -> tuple[object, JobRecord | None]:
    stat = entry.stat()
    version = stat.st_ino, stat.st_mtime_ns, stat.st_size
    # NFS may answer `stat` from its cache for up to a minute. Opening a file asks the server.
    is_current = version == old_version and record and record.status != JobStatus.RUNNING
    return version, record if is_current else read_record(Path(entry.path))
