"""`hydra.launcher.dry_run=true`: listing the jobs that would run, stay or be moved. It neither locks nor writes."""

import contextlib
import sys
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from hydra.core.utils import JobReturn

from ddp_launcher.app.folder import describe_run, with_anchored_patterns
from ddp_launcher.app.setup import Setup
from ddp_launcher.compat.hydra import sweeper as sweepers
from ddp_launcher.compose.checks import check_mean_over, check_size
from ddp_launcher.compose.composer import Composer
from ddp_launcher.coordinator.job import describe
from ddp_launcher.errors import LauncherError
from ddp_launcher.history import aside
from ddp_launcher.history.earlier import EarlierRuns
from ddp_launcher.history.plan import Planned, Planner
from ddp_launcher.lifecycle import Step, next_status
from ddp_launcher.protocol.program import Program
from ddp_launcher.store.sweep_info import SweepInfo


class DryRun:
    """Takes the place of `HydraSweep` in the launcher, and of the sweeper's `sweep()`, which would write files."""

    def __init__(
        self,
        setup: Setup,
        program: Program,
        composer_for: Callable[[SweepInfo], Composer],
        resources: contextlib.ExitStack,
    ) -> None:
        self._setup, self._program, self._composer_for, self._resources = setup, program, composer_for, resources
        self._sweeper: Any = sweepers.find_sweeper()
        if self._sweeper:
            sweepers.wrap_sweep(self._sweeper, self._list_and_exit)
            sweepers.adapt_if_basic(self._sweeper, setup.settings.max_jobs, check_size)

    def launch(self, batch: Sequence[Sequence[str]], first_num: int) -> Sequence[JobReturn]:
        raise LauncherError("hydra.launcher.dry_run needs a sweep that Hydra has started.")

    def _list_and_exit(self, arguments: list[str], sweep: Callable[[list[str]], Any]) -> NoReturn:
        setup, rerun = self._setup, self._setup.invocation.rerun
        with self._resources:
            earlier = EarlierRuns(setup.sweep_dir(), resume=setup.settings.resume)
            composer = self._composer_for(describe_run(setup, self._program, earlier))
            planner = Planner(earlier, composer, with_anchored_patterns(setup.settings, self._program))
            if rerun or sweepers.is_basic(self._sweeper):
                batch = (
                    rerun.given_jobs() if rerun else dict(enumerate(sweepers.grid_of(self._sweeper, sweep, arguments)))
                )
                planner.expect(batch)
                plans = [planner.plan(given, num) for num, given in batch.items()]
                if plans and not rerun:
                    check_mean_over(plans[0].job, setup.settings.mean_over)
            elif preview := getattr(self._sweeper, "preview", None):  # ddp_optuna
                plans = preview(planner, arguments)
            else:
                raise LauncherError(
                    f"hydra.launcher.dry_run cannot list the jobs of {type(self._sweeper).__name__}, which draws them "
                    "as it goes. Use a grid or hydra/sweeper=ddp_optuna."
                )
        print(_describe(plans, earlier))
        sys.exit(0)


def _describe(plans: list[Planned], earlier: EarlierRuns) -> str:
    from ddp_launcher.report.text import escape  # it imports rich, which is slow

    lines, moved = [], 0
    for planned in plans:
        job, record = planned.job, planned.record
        if planned.is_kept:
            status = next_status(record.status, Step.TRUST)
            lines.append(f"stay  {job.title} in {record.folder}: {status}")
            continue
        for old in planned.moves_aside[-1:]:
            moved, target = moved + 1, aside.new_folder_for(earlier.dir, old)
            lines.append(f"move  {describe(old.job, old.overrides)} from {old.folder} to {target}")
        remark = planned.remark or ("goes on from its last attempt" if record.attempts else "")
        lines.append(f"run   {job.title} in {record.folder}" + f": it {remark}" * bool(remark))
    kept = sum(planned.is_kept for planned in plans)
    lines.append(
        f"In {earlier.dir}, {len(plans) - kept} would run, {kept} stay and {moved} be moved. Nothing was changed."
    )
    return "\n".join(map(escape, lines))
