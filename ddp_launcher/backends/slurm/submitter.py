"""The login node's part: putting a checked sweep into Slurm's queue, and following it."""

import contextlib
import logging
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from pathlib import Path

from ddp_launcher.backends.slurm import request
from ddp_launcher.backends.slurm.allocation import SubmittedJob, SubmittedSweep
from ddp_launcher.backends.slurm.follow import follow
from ddp_launcher.backends.slurm.submission import files_of
from ddp_launcher.coordinator.placement import Demand
from ddp_launcher.errors import LauncherError
from ddp_launcher.history.plan import Planned
from ddp_launcher.history.sweep_folder import SweepFolder
from ddp_launcher.lifecycle import Step, next_status
from ddp_launcher.program.snapshot import Snapshot
from ddp_launcher.protocol.node import NodeInfo
from ddp_launcher.report.commands import how_to_reach
from ddp_launcher.report.table import render_table
from ddp_launcher.settings.backends import SlurmSettings
from ddp_launcher.store.code import Manifest, code_file
from ddp_launcher.store.records import read_sweep
from ddp_launcher.sweep.kept import KeptResults

log = logging.getLogger(__name__)


class Submitter:
    def __init__(self, settings: SlurmSettings, *, on_one_node: bool, search: str | None, detach: bool = False) -> None:
        """`search` is the sweeper's name, or None for a grid."""
        self._settings = replace(settings, nodes=1, tasks_per_node=1) if on_one_node else settings
        self._detach = detach
        request.check_request(self._settings)
        if search and settings.jobs_per_allocation:
            raise LauncherError(
                f"hydra.launcher.jobs_per_allocation={settings.jobs_per_allocation} splits a grid, and "
                f"{search} draws jobs as it goes. Use hydra.launcher.jobs_per_allocation=all."
            )

    def nodes_for(self, demand: Demand) -> list[NodeInfo]:
        return request.requested_nodes(self._settings, demand)

    def submit(
        self,
        folder: SweepFolder,
        grid: Sequence[Planned],
        freeze_project: Callable[[Path], Snapshot],
        manifest: Manifest,
        restart: dict[str, str],
        environ: Mapping[str, str],
    ) -> int:
        """Closes the folder, and returns the exit code. Without a `grid`, the sweeper runs inside the allocation."""
        settings = self._settings
        with contextlib.closing(folder):  # the allocation takes the lock next
            # Whatever may be refused comes before the records are written.
            request.dry_run(
                settings, folder.dir, math.ceil(len(grid) / (settings.jobs_per_allocation or math.inf)), environ
            )
            files_of(folder.dir).mkdir()
            snapshot = freeze_project(files_of(folder.dir) / "configs")
            folder.code.start()
            if not code_file(folder.dir, str((code := folder.code.version()).code)).exists():
                raise LauncherError("Nothing was submitted, since the jobs would not find their code.")
            jobs = self._record_and_split(folder, grid) if grid else None
            if jobs == []:
                log.info("No job is left to run, so nothing was submitted.")
                print(render_table(read_sweep(folder.dir), folder.dir, is_live=False), end="")
                return 0
            folder.begin()
            SubmittedSweep(settings, snapshot, code, manifest, restart, folder.earlier.run, datetime.now(), jobs).save(
                folder.dir
            )
        if not (settings.cpus_per_task or settings.cpus_per_gpu or settings.additional_parameters):
            log.warning("Without hydra.launcher.cpus_per_task, Slurm may give all the jobs of a node one CPU to share.")
        submission = request.submit(settings, folder.dir, len(jobs) if jobs else 1, environ, manifest.cwd)
        count = f", an array of {submission.allocations} allocations" * (submission.allocations > 1)
        log.info(f"Submitted as Slurm job {submission.job_id}{count}. {how_to_reach(folder.dir)}")
        return 0 if self._detach else follow(submission, folder.earlier.run)

    def _record_and_split(self, folder: SweepFolder, grid: Sequence[Planned]) -> list[dict[int, SubmittedJob]]:
        """Every job gets its record here, since allocations that run side by side could not agree on old folders.

        An earlier job gives way only when the new job starts, so a submission that never runs changes no result.
        """
        left, kept = [], KeptResults(folder)
        for planned in grid:
            job, record = planned.job, planned.record
            folder.enter(planned)
            if planned.is_kept:
                kept.warn_if_setup_differs(planned)
            else:
                record.status = next_status(record.status, Step.QUEUE)
                moved = [old.id for old in planned.moves_aside]
                left.append(
                    (job.num, SubmittedJob(list(job.given), record.id, record.folder, moved, dict(job.doubted_files)))
                )
            if planned.remark:
                log.warning(f"{job.title} {planned.remark}.")
            folder.save(record)
        size = self._settings.jobs_per_allocation or len(left) or 1
        return [dict(left[at : at + size]) for at in range(0, len(left), size)]
