"""`hydra/launcher=ddp_slurm` on the login node: check the jobs, freeze the project, submit, and follow."""

import contextlib
import logging
import math
import os
import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NoReturn

import psutil
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.utils import JobReturn, JobStatus
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig

from ddp_launcher.app import launcher_pass, whole_script
from ddp_launcher.app.checks import check_job, check_size
from ddp_launcher.app.compose import Composer
from ddp_launcher.app.start import capture, open_folder, read_setup
from ddp_launcher.app.sweep import Batch, enter_job
from ddp_launcher.app.sweeper import adapt_basic_sweeper, find_sweeper, is_basic
from ddp_launcher.backends.slurm import request
from ddp_launcher.backends.slurm.follow import follow, how_to_reach
from ddp_launcher.backends.slurm.orders import Orders, Share
from ddp_launcher.compat.hydra import search_path
from ddp_launcher.compat.hydra.loader import SweepLoader
from ddp_launcher.coordinator.job import Job
from ddp_launcher.coordinator.placement import Demand
from ddp_launcher.errors import LauncherError
from ddp_launcher.program.capture import capture_script
from ddp_launcher.program.snapshot import take_snapshot
from ddp_launcher.protocol.node import NodeInfo
from ddp_launcher.report.table import render_table
from ddp_launcher.settings.backends import SlurmSettings
from ddp_launcher.store.records import current_jobs, read_sweep
from ddp_launcher.store.submission import files_of
from ddp_launcher.store.sweep_folder import SweepFolder

log = logging.getLogger(__name__)


class Submitter:
    """It takes the sweep's place behind the launcher, and runs no job."""

    def __init__(self, context: HydraContext, task: TaskFunction, config: DictConfig, app_modules: list[str]) -> None:
        self._config, self._setup = config, read_setup(config, SlurmSettings)
        self._slurm: SlurmSettings = self._setup.own
        if self._setup.rerun:
            self._slurm = replace(self._slurm, nodes=1, tasks_per_node=1)
        request.check_request(self._slurm)
        search_path.check_support()
        own_pass = launcher_pass.current
        script = own_pass.script if own_pass else capture_script(is_first_launcher=False, is_whole=True)
        self._sweeper: Any = find_sweeper()
        if script is None or self._sweeper is None:
            raise LauncherError("hydra/launcher=ddp_slurm needs a script or module that calls a @hydra.main function.")
        self._script, self._options = script, own_pass.options if own_pass else None
        if self._slurm.jobs_per_allocation and not is_basic(self._sweeper):
            raise LauncherError(
                f"hydra.launcher.jobs_per_allocation={self._slurm.jobs_per_allocation} splits a grid, and "
                f"{type(self._sweeper).__name__} draws jobs as it goes. Use hydra.launcher.jobs_per_allocation=all."
            )
        if not self._setup.rerun:
            whole_script.choose_folder(config)
        # Now, so that a task which cannot travel is not found out hours later.
        program, _ = capture(context, task, self._setup.settings, app_modules, is_first=True)
        loader = SweepLoader(context.config_loader, config)
        self._composer = Composer(
            loader,
            program.script,
            "",
            self._nodes_for,
            self._setup.explicit,
            self._setup.rerun,
            shell_setup=self._slurm.setup,
        )
        self._grid: list[Job] = []
        self._run_sweeper = self._sweeper.sweep
        self._sweeper.sweep = self._submit_and_exit  # type: ignore[method-assign]

    def launch(self, batch: Batch, first_num: int) -> Sequence[JobReturn]:
        check_size(len(self._grid) + len(batch), self._setup.settings.max_jobs)
        self._grid += [self._check(overrides, num) for num, overrides in enumerate(batch, first_num)]
        return [JobReturn(status=JobStatus.COMPLETED) for _ in batch]

    def _nodes_for(self, demand: Demand) -> list[NodeInfo]:
        return request.requested_nodes(self._slurm, demand)

    def _check(self, overrides: Sequence[str], num: int) -> Job:
        job = self._composer.verified(self._composer.compose(overrides, num))
        check_job(job, self._nodes_for(job.demand))
        return job

    def _submit_and_exit(self, arguments: list[str]) -> NoReturn:
        rerun, sweeper = self._setup.rerun, self._sweeper
        # As they were before the script's first line, which runs again.
        environ = {**psutil.Process().environ(), **(rerun.as_variables() if rerun else {})}
        with contextlib.closing(open_folder(self._config, self._setup.settings, self._script.cwd)) as folder:
            if is_basic(sweeper) and not rerun:
                adapt_basic_sweeper(sweeper, self._setup.settings.max_jobs)
                self._run_sweeper(arguments)
            else:
                self._check(rerun.overrides if rerun else _one_job_of(sweeper, arguments), 0)
            # Whatever may be refused comes before the records, which take the place of an earlier run's.
            most = math.ceil(len(self._grid) / (self._slurm.jobs_per_allocation or math.inf))
            request.try_out(self._slurm, folder.dir, most, environ)
            files_of(folder.dir).mkdir()
            snapshot = take_snapshot(self._script, self._options, self._config, files_of(folder.dir) / "configs")
            shares = self._share_out(folder) if self._grid else None
            if shares == []:
                log.info("No job is left to run, so nothing was submitted.")
                print(render_table(current_jobs(read_sweep(folder.dir)), folder.dir, is_live=False), end="")
                sys.exit(0)
            folder.save_info()
            Orders(self._slurm, snapshot, folder.run, shares).save(folder.dir)
        self._warn_of_few_cpus()
        os.chdir(self._script.cwd)
        submission = request.submit(self._slurm, folder.dir, len(shares) if shares else 1, environ)
        count = f", an array of {submission.allocations} allocations" * (submission.allocations > 1)
        log.info(f"Submitted as Slurm job {submission.job_id}{count}. {how_to_reach(folder.dir)}")
        sys.exit(0 if self._slurm.detach else follow(submission, folder.run))

    def _share_out(self, folder: SweepFolder) -> list[Share]:
        """Every job gets its record here, since allocations that run side by side could not agree on old folders."""
        left = []
        for job in self._grid:
            entered = enter_job(job, folder, self._composer)
            if not entered.is_finished:
                folder.take_over(entered.entry)
                entered.entry.record.status = "waiting"
                left.append(job)
            folder.save(entered.entry)
        folder.note_all_started()
        size = self._slurm.jobs_per_allocation or len(left) or 1
        return [{job.num: list(job.given) for job in left[at : at + size]} for at in range(0, len(left), size)]

    def _warn_of_few_cpus(self) -> None:
        if not (self._slurm.cpus_per_task or self._slurm.cpus_per_gpu or self._slurm.additional_parameters):
            log.warning("Without hydra.launcher.cpus_per_task, Slurm may give all the jobs of a node one CPU to share.")


def _one_job_of(sweeper: Any, arguments: list[str]) -> list[str]:
    if draw := getattr(sweeper, "draw_example", None):  # ours, which checks its own settings too
        return list(draw(arguments))
    overrides = OverridesParser.create().parse_overrides(arguments)
    return [str(override.input_line) for override in overrides if not override.is_sweep_override()]
