"""Warnings for a resume that keeps results which other code, or another number of ranks, has computed."""

import logging

from ddp_launcher.history.plan import Planned
from ddp_launcher.history.sweep_folder import SweepFolder
from ddp_launcher.store.code_versions import CodeVersions, redo_command

log = logging.getLogger(__name__)

_MOST_NAMED = 10


class KeptResults:
    def __init__(self, folder: SweepFolder) -> None:
        self._folder = folder
        self._has_compared_code = self._has_warned_of_size = False

    def warn_if_setup_differs(self, planned: Planned) -> None:
        job, record = planned.job, planned.record
        if record.world_size not in (None, job.world_size) and not self._has_warned_of_size:
            self._has_warned_of_size = True
            log.warning(
                f"Job {job.num} is kept, though its world size was {record.world_size} and would now be "
                f"{job.world_size}. Results depend on that size. "
                "To repeat such jobs, run without hydra.launcher.resume."
            )
        if not self._has_compared_code:
            self._has_compared_code = True
            self._warn_of_other_code()

    def _warn_of_other_code(self) -> None:
        sweep_dir, earlier, versions = self._folder.dir, self._folder.earlier, CodeVersions()
        code, table = self._folder.code.version().code, earlier.table()
        kept = (record for record in table if code and earlier.is_resumable(record) and earlier.has_ended(record))
        changed = {record: names for record in kept if (names := versions.changed_files(sweep_dir, record, str(code)))}
        if changed:
            names = list(dict.fromkeys(name for names in changed.values() for name in names))
            listed = ", ".join(names[:_MOST_NAMED]) + f" and {len(names) - _MOST_NAMED} more" * (
                len(names) > _MOST_NAMED
            )
            labels = versions.labels((sweep_dir, record) for record in table)
            command = redo_command(
                sweep_dir, list(changed), {each: labels[each] for each in labels if earlier.has_ended(each)}
            )
            log.warning(
                f"The code has changed since job {next(iter(changed)).job} ran, and its result is kept. "
                f"Changed: {listed}. To redo all such jobs: {command}"
            )
