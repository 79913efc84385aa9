"""`hydra/launcher=ddp_slurm` on the login node. It checks the jobs and hands them to the scheduler, and runs none."""

import contextlib
import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.utils import JobReturn, JobStatus

from ddp_launcher.app import whole_script
from ddp_launcher.app.checks import check_job, check_mean_over, check_size
from ddp_launcher.app.compose import Composer
from ddp_launcher.app.setup import Setup, capture, open_folder
from ddp_launcher.backends.slurm.submitter import Submitter
from ddp_launcher.compat.hydra import search_path
from ddp_launcher.compat.hydra import sweeper as sweepers
from ddp_launcher.compat.hydra.loader import SweepLoader
from ddp_launcher.coordinator.job import Job
from ddp_launcher.errors import LauncherError
from ddp_launcher.program.capture import capture_script
from ddp_launcher.program.snapshot import take_snapshot


class SweepToSubmit:
    """Takes the place of `HydraSweep` in the launcher. Its `launch` only collects a grid's jobs."""

    def __init__(self, setup: Setup) -> None:
        run_command, rerun = setup.invocation.run_command, setup.invocation.rerun
        search_path.check_support()
        script = run_command.script if run_command else capture_script(is_first_launcher=False, is_whole=True)
        sweeper = sweepers.find_sweeper()
        if script is None or sweeper is None:
            raise LauncherError("hydra/launcher=ddp_slurm needs a script or module that calls a @hydra.main function.")
        self._setup, self._script, self._sweeper = setup, script, sweeper
        search = None if sweepers.is_basic(sweeper) else type(sweeper).__name__
        self._submitter = Submitter(
            setup.backend_settings, on_one_node=rerun is not None, search=search, detach=setup.settings.detach
        )
        whole_script.choose_folder(setup.config, setup.invocation)
        # A task that cannot be sent to its ranks must be refused now, and not hours later in the allocation.
        self._program, _ = capture(setup, is_first_launcher=True)
        loader, nodes_for = SweepLoader(setup.context.config_loader, setup.config), self._submitter.nodes_for
        self._composer = Composer(
            loader, self._program.script, "", nodes_for, setup.explicit, rerun, shell_setup=setup.backend_settings.setup
        )
        self._grid: list[Job] = []
        sweepers.wrap_sweep(sweeper, self._submit_and_exit)
        sweepers.adapt_if_basic(sweeper, setup.settings.max_jobs, check_size)

    def launch(self, batch: Sequence[Sequence[str]], first_num: int) -> Sequence[JobReturn]:
        check_size(len(self._grid) + len(batch), self._setup.settings.max_jobs)
        self._grid += [self._make_job(overrides, num) for num, overrides in enumerate(batch, first_num)]
        if len(self._grid) == len(batch):
            check_mean_over(self._grid[0], self._setup.settings.mean_over)
        return [JobReturn(status=JobStatus.COMPLETED) for _ in batch]

    def _make_job(self, overrides: Sequence[str], num: int) -> Job:
        job = self._composer.verified(self._composer.compose(overrides, num))
        check_job(job, self._submitter.nodes_for(job.demand))
        return job

    def _submit_and_exit(self, arguments: list[str], sweep: Callable[[list[str]], Any]) -> NoReturn:
        run_command, rerun = self._setup.invocation.run_command, self._setup.invocation.rerun
        # The variables as they were before the script's first line, since the script runs again in the allocation.
        environ = self._setup.invocation.environ_at_start() | (rerun.as_variables() if rerun else {})
        options = run_command.options if run_command else None
        freeze_project = functools.partial(take_snapshot, self._script, options, self._setup.config)
        with contextlib.closing(open_folder(self._setup, self._program)) as folder:
            if sweepers.is_basic(self._sweeper) and not rerun:
                sweep(arguments)
            else:
                for num, overrides in (
                    rerun.given_jobs() if rerun else {0: _one_job_of(self._sweeper, arguments)}
                ).items():
                    self._make_job(overrides, num)
            sys.exit(self._submitter.submit(folder, self._grid, self._composer.move, freeze_project, environ))


def _one_job_of(sweeper: Any, arguments: list[str]) -> list[str]:
    if draw := getattr(sweeper, "draw_example", None):  # ddp_optuna, which checks its own settings too
        return list(draw(arguments))
    overrides = OverridesParser.create().parse_overrides(arguments)
    return [str(override.input_line) for override in overrides if not override.is_sweep_override()]
