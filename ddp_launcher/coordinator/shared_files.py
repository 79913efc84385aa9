"""Finding files that several jobs use, from what their ranks report.

A job is suspect if it reads back its own file after another job has changed it, or if it finds another job's checkpoint
at a fixed path. Any other file that one job changes or reads after another has written it gets one warning.
"""

import glob
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import PurePath

from ddp_launcher.coordinator.job import Job
from ddp_launcher.protocol import assert_never
from ddp_launcher.protocol.files import FileUse, FileUsed

_MOST_FILES = 100_000  # beyond this, the oldest are forgotten
_MOST_NAMED = 10
_CURE = (
    "Keep each job's files in its own folder, ${hydra:runtime.output_dir}. With hydra.job.chdir=true, relative paths "
    "lead there. If jobs share a file on purpose, name it in hydra.launcher.shared_files."
)


@dataclass(frozen=True)
class Suspicion:
    path: str
    reason: str  # goes on from the job's title, as in "has loaded PATH, a checkpoint of job 3"


def is_shared_on_purpose(path: str, patterns: Sequence[str]) -> bool:
    """Whether one of `hydra.launcher.shared_files` names this real path, or a folder above it."""
    names = [path, *map(str, PurePath(path).parents)]
    for typed in map(os.path.expanduser, filter(None, patterns)):
        literal = os.path.realpath(typed)  # a path may have brackets in it, and so may the working directory
        pattern = os.path.normpath(os.path.join(glob.escape(os.getcwd()), typed))
        forms = (glob.escape(literal), literal, pattern, pattern.replace("/**/", "/"))
        if any(fnmatchcase(name, form) for name in names for form in forms):
            return True
        if any(os.path.realpath(match) in names for match in glob.iglob(typed)):  # a wildcard may stand for a link
            return True
    return False


@dataclass(slots=True)
class _Version:
    """What one job has last written to a file."""

    writer: Job
    write: FileUsed
    digest: str | None  # of a write in place, it is known only once some rank looks at the file again

    def equals(self, other: "_Version") -> bool:
        return self.digest is not None and self.digest == other.digest


@dataclass(slots=True)
class _File:
    versions: dict[int, _Version] = field(default_factory=dict)  # by job, with the latest last
    suspects: tuple[int, ...] = ()
    is_harmless: bool = False
    is_named: bool = False

    @property
    def latest(self) -> _Version | None:
        return next(reversed(self.versions.values()), None)


class SharedFiles:
    def __init__(self, shared_on_purpose: Sequence[str] = ()) -> None:
        self._shared_on_purpose = shared_on_purpose
        self._files: dict[tuple[str, str], _File] = {}  # by node and path; the node is empty on a shared file system
        self._named = 0

    def note(self, by: Job, node: str, used: FileUsed) -> Suspicion | str | None:
        """Returns why the job that has used the file is suspect, a warning, or None."""
        file = self._files.setdefault(("" if used.is_on_shared_disk else node, used.path), _File())
        if len(self._files) > _MOST_FILES:
            del self._files[next(iter(self._files))]
        if file.is_harmless or not (finding := _judge(file, by, used)):
            return None
        is_told = by.num in file.suspects if isinstance(finding, Suspicion) else file.is_named
        if is_told:
            return None
        # Only now, since it looks at the disk, and a link may not have been there when the sweep began.
        if is_shared_on_purpose(used.path, self._shared_on_purpose):
            file.is_harmless = True
            return None
        if isinstance(finding, Suspicion):
            file.suspects += (by.num,)
            return finding
        file.is_named, self._named = True, self._named + 1
        if self._named >= _MOST_NAMED:
            return f"{finding} No further shared file will be named." if self._named == _MOST_NAMED else None
        return f"{finding} {_CURE}" if self._named == 1 else finding


def _judge(file: _File, job: Job, used: FileUsed) -> Suspicion | str | None:
    if (latest := file.latest) and used.old_digest and not latest.write.new_digest:
        latest.digest = used.old_digest
    match used.use:
        case FileUse.READ:
            return _judge_read(file, job, used)
        case FileUse.WRITE:
            return _judge_write(file, job, used)
        case FileUse.LEAVE:
            return _find_overwrite(file, used.path)
        case FileUse.REMOVE:
            file.versions.pop(job.num, None)
        case FileUse.CACHE:
            file.is_harmless = True
        case _:
            assert_never(used.use)
    return None


def _judge_write(file: _File, job: Job, used: FileUsed) -> str | None:
    replaced = file.latest
    is_of_other_job = replaced and replaced.writer.num != job.num
    # If it is the job's own, another of its ranks may be halfway through it.
    earlier_overwrite = _find_overwrite(file, used.path) if is_of_other_job else None
    file.versions.pop(job.num, None)
    file.versions[job.num] = _Version(job, used, used.new_digest)
    if replaced and is_of_other_job and replaced.write.locks & used.locks:
        file.is_harmless = True
        return None
    may_turn_out_equal = replaced and not used.new_digest and (replaced.digest or not is_of_other_job)
    return earlier_overwrite if may_turn_out_equal else _find_overwrite(file, used.path)


def _find_overwrite(file: _File, path: str) -> str | None:
    versions = reversed(file.versions.values())
    latest, replaced = next(versions, None), next(versions, None)
    if latest and replaced and not latest.equals(replaced):
        return f"Jobs {replaced.writer.num} and {latest.writer.num} both write {path}."
    return None


def _judge_read(file: _File, reader: Job, used: FileUsed) -> Suspicion | str | None:
    path, own, latest = used.path, file.versions.get(reader.num), file.latest
    if not own and path in reader.doubted_files:  # nothing was mended, and the writer may not run again
        return Suspicion(path, reader.doubted_files[path])
    if not latest or latest is own:
        return None
    writer = latest.writer.num
    if own:
        reason = f"has written {path}, and read it back after job {writer} had replaced it"
        return None if own.equals(latest) else Suspicion(path, reason)
    if latest.write.locks:
        return None
    if used.is_checkpoint and not _is_handed_over(latest, reader, used):
        return Suspicion(path, f"has loaded {path}, a checkpoint of job {writer}")
    return None if latest.write.new_digest else f"Job {reader.num} reads {path}, which job {writer} has written."


def _is_handed_over(version: _Version, reader: Job, read: FileUsed) -> bool:
    """Whether the reader has asked for the writer's checkpoint, as an evaluation or population-based training does."""
    own_overrides = " ".join(text for text in reader.overrides if text not in version.writer.overrides)
    is_named = os.path.basename(read.path) in re.split(r"""[=/\[\],'" ]""", own_overrides)
    return is_named or (version.write.is_in_job_folder and not read.is_in_job_folder)
