"""`hydra/launcher=ddp_slurm` on the login node. It checks the jobs and hands them to the scheduler, and runs none."""

import contextlib
import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.utils import JobReturn, JobStatus

from ddp_launcher.app.dry_run import DryRun
from ddp_launcher.app.folder import manifest_of, open_folder, with_anchored_patterns
from ddp_launcher.app.setup import Setup, capture
from ddp_launcher.backends.slurm.submitter import Submitter
from ddp_launcher.compat.hydra import search_path
from ddp_launcher.compat.hydra import sweeper as sweepers
from ddp_launcher.compat.hydra.loader import SweepLoader
from ddp_launcher.compose.checks import check_mean_over, check_size
from ddp_launcher.compose.composer import Composer
from ddp_launcher.errors import LauncherError
from ddp_launcher.history.plan import Planner
from ddp_launcher.program.capture import capture_script
from ddp_launcher.program.snapshot import take_snapshot
from ddp_launcher.store.sweep_info import SweepInfo


class SweepToSubmit:
    """Takes the place of `HydraSweep` in the launcher. Its `launch` only collects a grid's jobs."""

    def __init__(self, setup: Setup) -> None:
        run_command, rerun = setup.invocation.run_command, setup.invocation.rerun
        search_path.check_support()
        script = run_command.script if run_command else capture_script(is_first_launcher=False, is_whole=True)
        sweeper = sweepers.find_sweeper()
        if script is None or sweeper is None:
            raise LauncherError("hydra/launcher=ddp_slurm needs a script or module that calls a @hydra.main function.")
        self._setup, self._sweeper = setup, sweeper
        search = None if sweepers.is_basic(sweeper) else type(sweeper).__name__
        self._submitter = Submitter(
            setup.backend_settings, on_one_node=rerun is not None, search=search, detach=setup.settings.detach
        )
        setup.warn_if_run_dir_is_idle()
        # A task that cannot be sent to its ranks must be refused now, and not hours later in the allocation.
        self._program, _ = capture(setup, is_first_launcher=True)
        self._grid: dict[int, Sequence[str]] = {}
        if setup.settings.dry_run:
            DryRun(setup, self._program, self._composer_for, contextlib.ExitStack())
        else:
            sweepers.wrap_sweep(sweeper, self._submit_and_exit)
            sweepers.adapt_if_basic(sweeper, setup.settings.max_jobs, check_size)

    def launch(self, batch: Sequence[Sequence[str]], first_num: int) -> Sequence[JobReturn]:
        check_size(len(self._grid) + len(batch), self._setup.settings.max_jobs)
        self._grid.update(enumerate(batch, first_num))
        return [JobReturn(status=JobStatus.COMPLETED) for _ in batch]

    def _composer_for(self, info: SweepInfo) -> Composer:
        setup = self._setup
        return Composer(
            SweepLoader(setup.context.config_loader, setup.config),
            self._program.script,
            "",
            self._submitter.nodes_for,
            setup.explicit,
            info,
            rerun=setup.invocation.rerun,
            move_sweep_dir=setup.move_sweep_dir,
            shell_setup=setup.backend_settings.setup,
        )

    def _submit_and_exit(self, arguments: list[str], sweep: Callable[[list[str]], Any]) -> NoReturn:
        setup, rerun = self._setup, self._setup.invocation.rerun
        folder, info = open_folder(setup, self._program)
        with contextlib.closing(folder):
            composer = self._composer_for(info)
            planner = Planner(folder.earlier, composer, with_anchored_patterns(setup.settings, self._program))
            if sweepers.is_basic(self._sweeper) and not rerun:
                sweep(arguments)
            else:
                for num, given in (
                    rerun.given_jobs().items() if rerun else enumerate(_some_jobs_of(self._sweeper, arguments))
                ):
                    composer.compose(given, num)
            planner.expect(self._grid)
            plans = [planner.plan(given, num) for num, given in self._grid.items()]
            if plans:
                check_mean_over(plans[0].job, setup.settings.mean_over)
            freeze_project, manifest = functools.partial(take_snapshot, setup.config), manifest_of(setup, self._program)
            restart = setup.restart_in(str(folder.dir)).as_variables()
            # The variables as they were before the script's first line, since the script runs again in the allocation.
            sys.exit(
                self._submitter.submit(
                    folder, plans, freeze_project, manifest, restart, setup.invocation.environ_at_start()
                )
            )


def _some_jobs_of(sweeper: Any, arguments: list[str]) -> list[list[str]]:
    if draw := getattr(sweeper, "draw_examples", None):  # ddp_optuna, which checks its own settings too
        return list(draw(arguments))
    overrides = OverridesParser.create().parse_overrides(arguments)
    return [[str(override.input_line) for override in overrides if not override.is_sweep_override()]]
