"""Finding files that several jobs use, from what their ranks report. It does no I/O.

A job would compute a wrong result, and so it fails, if it reads back its own file after another job has replaced it,
or if it finds another job's checkpoint at a fixed path and goes on from there. Any other file that two jobs write, or
that one writes and another reads, gets one warning. Caches get none: a cache is written under a lock that its writers
have in common, or renamed into place with the same content by each.
"""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import PurePath

from ddp_launcher.coordinator.job import Job
from ddp_launcher.protocol import assert_never
from ddp_launcher.protocol.files import FileUse, FileUsed

_MOST_FILES = 100_000  # beyond this, the oldest are forgotten
_MOST_NAMED = 10
_CURE = (
    "Keep each job's files in its own folder, ${hydra:runtime.output_dir}. "
    "With hydra.job.chdir=true, relative paths lead there."
)
_HAND_OVER = (
    "Do so before you resume, or the job will load this file again. "
    "To go on from another job's checkpoint on purpose, load it from that job's own folder."
)


@dataclass(frozen=True)
class Suspicion:
    path: str
    reason: str  # goes on from the job's title, as in "has loaded PATH, a checkpoint of job 3"


def is_shared_on_purpose(path: str, patterns: Sequence[str]) -> bool:
    """`patterns` are those of `hydra.launcher.shared_files`."""
    return any(map(PurePath(path).match, patterns))


@dataclass(slots=True)
class _File:
    # By job, with the latest writer last. A version has a digest only if it was renamed into place.
    versions: dict[int, str | None] = field(default_factory=dict)
    last_writer: Job | None = None
    reader: int | None = None  # the latest job that has read it
    locks: frozenset[str] = frozenset()  # the file locks that the latest writer held
    is_cache: bool = False
    is_named: bool = False


class SharedFiles:
    def __init__(self, shared_on_purpose: Sequence[str] = ()) -> None:
        self._shared_on_purpose = shared_on_purpose
        self._files: dict[tuple[str, str], _File] = {}  # by node and path; the node is empty on a shared file system
        self._named = 0

    def note(self, by: Job, node: str, used: FileUsed) -> Suspicion | str | None:
        """Returns why the job that has used the file is suspect, a warning, or None."""
        if is_shared_on_purpose(used.path, self._shared_on_purpose):
            return None
        job = by.num
        file = self._files.setdefault(("" if used.is_on_shared_disk else node, used.path), _File())
        if len(self._files) > _MOST_FILES:
            del self._files[next(iter(self._files))]
        if file.is_cache:
            return None
        writer, digest = next(reversed(file.versions.items()), (job, None))
        match used.use:
            case FileUse.WRITE:
                file.versions.pop(job, None)
                file.versions[job], file.last_writer = used.digest, by
                file.is_cache, file.locks = writer != job and bool(file.locks & used.locks), used.locks
                if writer != job and not file.is_cache and (digest is None or digest != used.digest):
                    return self._name(file, f"Jobs {writer} and {job} both write {used.path}.")
                if file.reader not in (None, job) and used.digest is None and not used.locks:
                    return self._name(file, f"Job {job} writes {used.path}, which job {file.reader} has read.")
            case FileUse.READ:
                file.reader = job
                if writer != job:
                    return self._judge_read(file, by, used)
            case FileUse.REMOVE:
                file.versions.pop(job, None)
                file.reader = None
            case FileUse.CACHE:
                file.is_cache = True
            case _:
                assert_never(used.use)
        return None

    def _judge_read(self, file: _File, reader: Job, used: FileUsed) -> Suspicion | str | None:
        """For a file that another job was the last to write."""
        job, (writer, digest) = reader.num, next(reversed(file.versions.items()))
        if job in file.versions:
            if digest is not None and digest == file.versions[job]:
                return None
            return Suspicion(used.path, f"has written {used.path}, and read it back after job {writer} had replaced it")
        if file.locks:
            return None
        if used.is_checkpoint and file.last_writer and not _is_handed_over(used.path, file.last_writer, reader):
            return Suspicion(used.path, f"has loaded {used.path}, a checkpoint of job {writer}")
        return None if digest else self._name(file, f"Job {job} reads {used.path}, which job {writer} has written.")

    def _name(self, file: _File, finding: str) -> str | None:
        if file.is_named or self._named == _MOST_NAMED:
            return None
        file.is_named, self._named = True, self._named + 1
        if self._named == _MOST_NAMED:
            return f"{finding} No further shared file will be named."
        return f"{finding} {_CURE}" if self._named == 1 else finding


def _is_handed_over(path: str, writer: Job, reader: Job) -> bool:
    """Whether the reader has asked for the writer's checkpoint, as an evaluation or population-based training does."""
    writers_folder, readers_folder = writer.spec.output_dir, reader.spec.output_dir
    # `path` has no links in it and the folders may have, so only a folder's last name is compared.
    is_in_writers_folder = os.path.basename(writers_folder) in PurePath(path).parts[:-1]
    is_named = any(os.path.basename(path) in text for text in reader.overrides if text not in writer.overrides)
    return is_named or (is_in_writers_folder and writers_folder != readers_folder)
