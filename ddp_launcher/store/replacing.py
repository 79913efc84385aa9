"""`hydra-ddp rerun --replace`: the results of a rerun take the place of the original jobs."""

import logging
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from ddp_launcher.lifecycle import JobStatus
from ddp_launcher.store.code import code_file
from ddp_launcher.store.files import write_atomically
from ddp_launcher.store.records import JobRecord, jobs_dir, read_record, read_records, write_record

log = logging.getLogger(__name__)


def replace_jobs(sweep_dir: Path, rerun_dir: Path, names: Mapping[int, str], overrides: list[str]) -> None:
    """`names` has each original record's name by job number. Call it with the lock on `sweep_dir`.

    No file of an original job changes. Its record is marked as replaced, and only if the rerun is done.
    """
    for new in read_records(rerun_dir).values():
        old_file = jobs_dir(sweep_dir) / f"{names[new.job]}.json"
        if new.status is not JobStatus.DONE or (old := read_record(old_file)) is None:
            log.warning(f"Job {new.job} keeps its earlier result, since its rerun is {new.status}.")
            continue
        record = _in_place_of(old, new, overrides)
        record.folder = os.path.relpath(rerun_dir / new.folder, sweep_dir)
        name = f"{old_file.stem.partition('-rerun-')[0]}-rerun-{os.path.basename(record.folder)}"
        if new.value_file:
            record.value_file, pickled = f"{name}.pkl", (jobs_dir(rerun_dir) / new.value_file).read_bytes()
            write_atomically(jobs_dir(sweep_dir) / record.value_file, pickled)
        if new.code and code_file(rerun_dir, new.code).exists():  # it has all files of the sweep's zip of that name
            code_file(sweep_dir, new.code).parent.mkdir(exist_ok=True)
            write_atomically(code_file(sweep_dir, new.code), code_file(rerun_dir, new.code).read_bytes())
        write_record(jobs_dir(sweep_dir) / f"{name}.json", record)  # first, so that a kill leaves the job in the table
        write_record(old_file, replace(old, replaced=True))
        log.info(f"Job {new.job}'s result is now the one in {record.folder}. Its earlier files stay in {old.folder}.")


def is_rerun(record: JobRecord) -> bool:
    """Whether this result has replaced the job's original one."""
    return record.folder.startswith("reruns/")


def _in_place_of(old: JobRecord, new: JobRecord, overrides: list[str]) -> JobRecord:
    """The rerun's record with the original's identity, so that a resume and a search treat it as the original job."""
    record = replace(new, job=old.job, run=old.run, trial=old.trial, rerun_overrides=[*old.rerun_overrides, *overrides])
    record.fingerprint, record.resolved, record.variables = old.fingerprint, old.resolved, old.variables
    record.config_name = old.config_name
    if new.code == old.code and new.git_commit is None:  # it has run the saved code
        record.git_commit, record.git_dirty = old.git_commit, old.git_dirty
    return record
