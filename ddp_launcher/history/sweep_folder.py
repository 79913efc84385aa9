"""A sweep's folder, locked for one run: carrying out each job's plan on the disk, and writing the records."""

import contextlib
import errno
import logging
import os
import shutil
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from ddp_launcher.errors import LauncherError
from ddp_launcher.history import aside
from ddp_launcher.history.earlier import EarlierRuns, fresh_run_file
from ddp_launcher.history.plan import Planned
from ddp_launcher.lifecycle import Step, StopReason, next_status
from ddp_launcher.store.code import CodeVersion, SweepCode
from ddp_launcher.store.lock import lock_file, take_lock
from ddp_launcher.store.record import JobRecord, jobs_dir
from ddp_launcher.store.records import record_file, write_record
from ddp_launcher.store.sweep_info import SweepInfo, keep_info, write_info
from ddp_launcher.system.files import write_atomically

log = logging.getLogger(__name__)

FULL_DISK = errno.ENOSPC, errno.EDQUOT, errno.EFBIG
_ROOM_TO_START = 1 << 16  # in bytes


class SweepFolder:
    def __init__(self, sweep_dir: str, resume: bool, *, is_requeued: bool = False, run: int | None = None) -> None:
        self.dir = Path(os.path.abspath(sweep_dir))
        self.info: SweepInfo | None = None  # None in a Slurm allocation, since the login node has written it
        self.digest_variables: Callable[[Iterable[str]], dict[str, str | None]] = lambda _: {}  # for `info`
        self._has_begun = self._has_warned_of_disk = False
        self._amending, self._restoring = threading.Lock(), threading.Lock()
        try:
            self._make_files()
        except OSError as error:
            raise LauncherError(describe_unwritable(sweep_dir, error)) from None
        try:
            self._take_lock()
            self.earlier = EarlierRuns(sweep_dir, resume=resume, is_requeued=is_requeued, run=run)
            self.code = SweepCode(os.sep, CodeVersion)
            self._must_note_fresh_run = not resume and any(old.run < self.earlier.run for old in self.earlier.started)
            # By id, to write them again if a task deletes them.
            self._on_disk = {record.id: record for record in self.earlier.stored.records if record.attempts}
            self._tidy_up()
        except BaseException:
            self._lock.close()
            raise

    def _make_files(self) -> None:
        jobs_dir(self.dir).mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=jobs_dir(self.dir), buffering=0) as probe:
            while probe.tell() < _ROOM_TO_START:
                probe.write(bytes(_ROOM_TO_START))
        self._lock = lock_file(self.dir).open("a+b", buffering=0)

    def _take_lock(self) -> None:
        take_lock(self._lock.fileno(), self.dir)

    def _tidy_up(self) -> None:
        """After an earlier release, or a launcher that was killed."""
        for unfinished in jobs_dir(self.dir).glob("*.tmp"):
            unfinished.unlink(missing_ok=True)
        migrated = set(self.earlier.stored.migrated)
        for record in list(self._on_disk.values()):
            status = next_status(record.status, StopReason.INTERRUPT)
            if record in migrated or status is not record.status:
                self.amend(record, status=status)
            self._finish_move(record)
        for path in self.earlier.stored.damaged:
            log.warning(f"{path} is damaged, so its job counts as not done. A copy is kept as {path.stem}.damaged.")
            with contextlib.suppress(OSError):
                shutil.copyfile(path, path.with_suffix(".damaged"))

    def close(self) -> None:
        self.code.version()  # waits for the thread that saves the code
        self._lock.close()

    def begin(self) -> None:
        """Call it only once a job has passed all checks, since it replaces the earlier run's info and queue."""
        self.code.start()
        if self._has_begun:
            return
        self._has_begun = True
        for record in self.earlier.stored.records:
            if not record.attempts:
                record_file(self.dir, record.id).unlink(missing_ok=True)
        if self.info:
            with contextlib.suppress(OSError):  # the records' own write reports a full disk
                if self.earlier.run > 1:
                    keep_info(self.dir, self.earlier.run - 1)
                write_info(self.dir, self.info)

    def enter(self, planned: Planned) -> None:
        """Makes the job a part of this run. The caller saves its record."""
        self.begin()
        job, record = planned.job, planned.record
        # A swept config file or override may read a variable that the sweep's own config does not.
        if self.info and (new := job.reads - self.info.variable_digests.keys()):
            self.info.variable_digests.update(self.digest_variables(new))
            with contextlib.suppress(OSError):
                write_info(self.dir, self.info)
        for other, num in planned.renumbers.items():
            self.amend(other, job=num)
        record.job, record.run, record.trial, record.outdated_in = job.num, self.earlier.run, planned.trial, None
        if record.resolved is None:  # the record was damaged, or did not say
            record.overrides, record.fingerprint, record.resolved = job.overrides, job.fingerprint, job.resolved
            record.variables, record.config_name = job.variables, job.config_name
        if not self.earlier.is_requeued:  # the planner has found each of these to be shared on purpose
            record.status, record.suspect_files = next_status(record.status, Step.TRUST), {}

    def saved_records(self) -> list[JobRecord]:
        """Those of all runs."""
        return list(self._on_disk.values())

    def as_saved(self, record: JobRecord) -> JobRecord:
        """With what was added as it was written, such as its code."""
        return self._on_disk[record.id]

    def still_damaged(self) -> list[Path]:
        return [path for path in self.earlier.stored.damaged if path.stem not in self._on_disk]

    def make_room(self, record: JobRecord, moves_aside: list[JobRecord]) -> list[str]:
        """Before a job's first start. Returns the files in its folder that no job has made."""
        if self._must_note_fresh_run:
            with contextlib.suppress(OSError):
                write_atomically(fresh_run_file(self.dir), str(self.earlier.run).encode())
            self._must_note_fresh_run = False
        for old in moves_aside:  # the allocation that began a move may have been killed
            self._finish_move(old)
        folder, occupants = self.dir / record.folder, self.earlier.by_folder.get(record.folder, [])
        occupants = [old for old in occupants if old.id != record.id]
        if occupants and not moves_aside:
            self._save_curves(occupants)
            return occupants[-1].found_files
        copied = self._move_aside(occupants, record) if occupants else set()
        return [name for name in aside.list_files(folder) if name not in copied]

    def _save_curves(self, occupants: list[JobRecord]) -> None:
        """The earlier results count until the new job has one, and its metrics are about to take their file."""
        for old in (old for old in occupants if old.has_result and not old.earlier_metrics):
            with contextlib.suppress(OSError):
                shutil.copy2(old.metrics_file(self.dir), jobs_dir(self.dir) / f"{old.id}.jsonl")
            self.amend(old, earlier_metrics=f"{old.id}.jsonl")

    def _move_aside(self, occupants: list[JobRecord], new: JobRecord) -> set[str]:
        """Returns the names that were copied, and so are still in the folder."""
        *older, latest = occupants
        target, names = aside.new_folder_for(self.dir, latest), aside.files_of(self.dir, latest, self.earlier.by_folder)
        with self._explaining_move(new.folder, target):
            copied = aside.copy_inputs(self.dir / new.folder, names, new.overrides, self.dir / target)
        self.amend(
            latest, folder=target, found_files=[], unmoved=[f"{new.folder}/{name}" for name in sorted(names - copied)]
        )
        for old in older:
            self.amend(old, folder=target, found_files=[])
        self._finish_move(latest)
        folder = self.earlier.job_folder(new)
        log.info(f"Job {new.job} takes the folder {folder} from an earlier job, which is now in {target}.")
        return copied

    def _finish_move(self, record: JobRecord) -> None:
        if record.unmoved:
            with self._explaining_move(str(Path(record.unmoved[0]).parent), record.folder):
                aside.finish_move(self.dir, record)
            self.amend(record, unmoved=[])

    @contextlib.contextmanager
    def _explaining_move(self, folder: str, target: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise LauncherError(
                f"{self.dir / folder} holds an earlier job with another config, which cannot be moved to {target}: "
                f"{error}. Move it yourself, or choose another hydra.sweep.dir."
            ) from None

    def amend(self, record: JobRecord, **changes: Any) -> None:
        """Changes an earlier run's record, on the disk too. Any thread may call it."""
        with self._amending:
            for name, value in changes.items():
                setattr(record, name, value)
            if record.id in self._on_disk:  # else its file is damaged, and has to stay so until its job has run
                self.save(replace(record))

    def note_all_started(self) -> None:
        """Each job of this run has a record of its own now, so a resume may take the other earlier results again."""
        with contextlib.suppress(OSError):
            fresh_run_file(self.dir).unlink()

    def save(self, record: JobRecord, pickled_value: bytes | None = None) -> None:
        self._on_disk[record.id] = record
        try:
            if not jobs_dir(self.dir).is_dir():
                with self._restoring:
                    self._restore()
            if pickled_value and record.value_file:
                write_atomically(jobs_dir(self.dir) / record.value_file, pickled_value)
            write_record(self.dir, record)
        except OSError as error:  # the job's result still reaches the sweeper
            if not self._has_warned_of_disk:
                self._has_warned_of_disk = True
                log.warning(
                    f"Cannot record jobs in {jobs_dir(self.dir)}: {error.strerror}. A resume would repeat them."
                )

    def _restore(self) -> None:
        """Writes `.ddp` again. A single job may have the sweep's folder as its own, and its task may empty it."""
        if jobs_dir(self.dir).is_dir():  # another job's write has come first
            return
        self._lock.close()
        self._make_files()
        self._take_lock()
        if self.info:
            write_info(self.dir, self.info)
        for record in list(self._on_disk.values()):
            write_record(self.dir, record)


def describe_unwritable(sweep_dir: str | Path, error: OSError) -> str:
    cure = "Free some space there" if error.errno in FULL_DISK else "Choose another folder"
    return f"hydra.sweep.dir={sweep_dir} cannot be written: {error.strerror}. {cure}."
