"""`hydra-ddp rerun --replace`: the results of a rerun take the place of the original jobs."""

import logging
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from ddp_launcher.lifecycle import JobStatus
from ddp_launcher.store.code import code_file
from ddp_launcher.store.record import JobRecord, jobs_dir
from ddp_launcher.store.records import read_stored, write_record
from ddp_launcher.system.files import is_public, write_atomically

log = logging.getLogger(__name__)


def replace_jobs(sweep_dir: Path, rerun_dir: Path, ids: Mapping[int, str], overrides: list[str]) -> None:
    """`ids` has each original job's by its number. Call it with the lock on `sweep_dir`. No file of theirs changes."""
    stored = read_stored(sweep_dir)
    for record in stored.migrated:  # a folder's records are migrated together
        write_record(sweep_dir, record)
    originals = {record.id: record for record in stored.records}
    for new in read_stored(rerun_dir).records:
        if new.status is not JobStatus.DONE or (old := originals.get(ids[new.job])) is None:
            log.warning(f"Job {new.job} keeps its earlier result, since its rerun is {new.status}.")
            continue
        record = _in_place_of(old, new, overrides)
        record.folder = os.path.relpath(rerun_dir / new.folder, sweep_dir)
        record.id = f"{old.id.partition('-rerun-')[0]}-rerun-{os.path.basename(record.folder)}"
        if new.value_file:
            record.value_file, pickled = f"{record.id}.pkl", (jobs_dir(rerun_dir) / new.value_file).read_bytes()
            write_atomically(jobs_dir(sweep_dir) / record.value_file, pickled)
        if (
            new.code
            and (archive := code_file(rerun_dir, new.code)).exists()
            and not code_file(sweep_dir, new.code).exists()
        ):
            code_file(sweep_dir, new.code).parent.mkdir(exist_ok=True)
            write_atomically(
                code_file(sweep_dir, new.code), archive.read_bytes(), is_private=not is_public(str(archive))
            )
        write_record(sweep_dir, record)
        log.info(f"Job {new.job}'s result is now the one in {record.folder}. Its earlier files stay in {old.folder}.")


def is_rerun(record: JobRecord) -> bool:
    """Whether this result has replaced the job's original one."""
    return "-rerun-" in record.id


def _in_place_of(old: JobRecord, new: JobRecord, overrides: list[str]) -> JobRecord:
    """The rerun's record with the original's identity, so that a resume and a search treat it as the original job."""
    identity = (
        "job",
        "first_run",
        "run",
        "trial",
        "outdated_in",
        "fingerprint",
        "resolved",
        "variables",
        "config_name",
    )
    record = replace(new, **{name: getattr(old, name) for name in identity})
    record.replaces = list(dict.fromkeys([old.id, *old.replaces]))
    record.rerun_overrides = [*old.rerun_overrides, *overrides]
    if new.code == old.code and new.git_commit is None:  # it has run the saved code
        record.git_commit, record.git_dirty = old.git_commit, old.git_dirty
    return record
