"""Deciding each job of a run before it is submitted: its record, number and folder, and whether it has to run at all.

Planning changes nothing. `SweepFolder` carries a plan out, and `hydra.launcher.dry_run` only lists it.
"""

import functools
import itertools
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from ddp_launcher.coordinator.job import Job
from ddp_launcher.coordinator.shared_files import is_shared_on_purpose
from ddp_launcher.errors import LauncherError
from ddp_launcher.history.earlier import EarlierRuns, short
from ddp_launcher.history.job_folders import JobFolders
from ddp_launcher.history.matching import Configs, Matcher, has_config
from ddp_launcher.history.numbers import Numbers
from ddp_launcher.settings.schema import SweepSettings
from ddp_launcher.store.record import JobRecord, TrialInfo


@dataclass(frozen=True)
class Planned:
    job: Job
    record: JobRecord  # a new one, or the earlier one that is kept or continued
    trial: TrialInfo | None = None
    is_kept: bool = False
    value: object = None  # what a kept job has returned
    remark: str = ""  # goes on from the job's title, as in "runs again, since its folder is gone"
    moves_aside: list[JobRecord] = field(default_factory=list)  # their files leave the job's folder when it starts
    renumbers: Mapping[JobRecord, int] = field(default_factory=dict)
    compose: Callable[[], Job] | None = None  # for a kept `job` that lacks its config, which takes long to compose

    def has_config_of(self, earlier: JobRecord) -> bool:
        return self.is_kept or earlier.id in (self.record.id, *self.record.replaces)

    def with_job(self, **changes: Any) -> "Planned":
        return replace(self, job=replace(self.job, **changes))


class PlanJob(Protocol):
    """`Planner.plan`, or a function around it."""

    def __call__(
        self, given: Sequence[str], num: int, trial: TrialInfo | None = None, *, must_run: bool = False
    ) -> Planned: ...


class Planner:
    def __init__(self, earlier: EarlierRuns, configs: Configs, settings: SweepSettings) -> None:
        self.earlier, self._configs, self._settings = earlier, configs, settings
        self._numbers, self._folders = Numbers(earlier), JobFolders(earlier)
        self._matcher = Matcher(earlier, configs, settings.ignore_keys or ())
        self._by_id = {record.id: record for record in earlier.started}  # the new records join these

    def expect(self, batch: Mapping[int, Sequence[str]]) -> bool:
        """Takes overrides by job number. Returns whether all these jobs must be planned before the first starts."""
        self._numbers.expect(1 + max(batch, default=-1))
        self._folders.note_overrides(list(batch.values()))
        return self._folders.may_lose_inputs

    def expect_search(self, overrides: Sequence[str]) -> None:
        self._folders.refuse_inputs_at_risk(overrides)

    def plan(
        self, given: Sequence[str], num: int, trial: TrialInfo | None = None, *, must_run: bool = False
    ) -> Planned:
        """`num` is the sweeper's number for the job. A trial keeps it."""
        if not must_run and (kept := self._keep_without_composing(given, num, trial)):
            return kept
        job = self._configs.compose(given, num)
        # The earlier job with this config. Without `resume` it is only replaced, and not continued.
        same = self._matcher.same_config(job, trial)
        continued = same if same and self._can_continue(same) else None
        if not trial and (num := self._numbers.choose(job, continued)) != job.num:
            job = self._configs.compose(given, num)
            continued, same = (None, None) if job.depends_on_num else (continued, same)
        self._matcher.claimed.update([same] if same else [])
        planned = self._continue(job, continued, trial, must_run) if continued else self._begin(job, same, trial)
        if not planned.is_kept:
            self._check_paths(planned)
        return replace(planned, renumbers=self._numbers.take(planned.job, continued))

    def _check_paths(self, planned: Planned) -> None:
        job = planned.job
        for former in self.earlier.former_dirs:
            if paths := self._configs.paths_into(job, os.path.normpath(os.path.join(former, planned.record.folder))):
                raise LauncherError(
                    f"{job.title} would write to {paths[0]}, which its config names, but the sweep has moved to "
                    f"{self.earlier.dir}. Move it back, or give that key the new place."
                )
        if self._folders.may_lose_inputs:
            self._folders.note_paths(job, self._configs.paths_into(job, str(self.earlier.dir)), bool(planned.trial))

    def _continue(self, job: Job, old: JobRecord, trial: TrialInfo | None, must_run: bool) -> Planned:
        """The job has the folder of the earlier job with its config, where the script can find its checkpoint."""
        own = self.earlier.job_folder(old)
        there = job if own == job.spec.output_dir else self._configs.compose(job.given, job.num, own)
        remark, doubts = "", self._doubts(old)
        if self.earlier.has_ended(old) and not (must_run or doubts):
            try:
                value = self.earlier.saved_value(old)
            except LauncherError as reason:
                remark = f"runs again, since {reason}"
            else:
                self._folders.take_own(old, job.num)
                self._matcher.note_unchanged(there, old)
                return Planned(there, old, trial, is_kept=True, value=value)
        if there is not job and self._configs.paths_into(there, job.spec.output_dir):  # it would write there anyway
            planned = self._begin(job, old, trial)
            return replace(planned, remark="begins anew, since its config names a folder that its files have left")
        self._folders.take_own(old, job.num)
        job = there
        job = replace(job, doubted_files=self._inherited_doubts(old))
        if doubts or (must_run and old.has_result):  # its checkpoint is in doubt too, so it begins anew
            moved = self._folders.take_from_earlier(job, old.folder)
            remark = f"runs again, since it {next(iter(doubts.values()))}" if doubts else ""
            return Planned(job, self._new_record(job, old, trial), trial, remark=remark, moves_aside=moved)
        is_new = old.has_result or not has_config(old, job)
        return Planned(job, self._new_record(job, old, trial) if is_new else old, trial, remark=remark)

    def _begin(self, job: Job, same: JobRecord | None, trial: TrialInfo | None) -> Planned:
        """The job has the folder that its config names, unless another job needs that."""
        wanted = job.spec.output_dir
        folder = os.path.relpath(wanted, self.earlier.dir)
        occupants, sharer = self._folders.occupants(folder), self._folders.job_in(folder)
        latest = occupants[-1] if occupants else None
        remark = self._matcher.why_new(job, latest)
        if sharer is not None or any(map(self.earlier.is_resumable, occupants)):
            other = self._folders.unused(folder, own=same.folder if same else None)
            elsewhere = self._configs.compose(job.given, job.num, os.path.normpath(self.earlier.dir / other))
            if not self._configs.paths_into(elsewhere, wanted):
                owner = f"job {sharer}" if sharer is not None else "an earlier job"
                remark = f"{remark + '. It ' if remark else ''}runs in {other}, since {owner} has the folder {folder}"
                job, folder, latest = elsewhere, other, None
            elif sharer is not None:
                raise LauncherError(
                    f"Jobs {sharer} and {job.num} would write over each other's files in {wanted}, which their config "
                    "names. Give each job a folder of its own, in hydra.sweep.subdir and in the config."
                )
        self._folders.take_new(job, folder)
        must_move = latest and (self._doubts(latest) or not self._matcher.may_share_folder(job, latest))
        moved = self._folders.take_from_earlier(job, folder) if must_move else []
        job = replace(job, doubted_files=self._inherited_doubts(same) if same else {})
        return Planned(job, self._new_record(job, same, trial), trial, remark=remark, moves_aside=moved)

    def _keep_without_composing(self, given: Sequence[str], num: int, trial: TrialInfo | None) -> Planned | None:
        """Composing takes 8 ms a job, which adds up in a resume of thousands."""
        if (found := self._matcher.unchanged_like(given, num, trial)) is None:
            return None
        old, like = found
        spec = replace(like.spec, num=old.job, output_dir=self.earlier.job_folder(old), config=b"")
        job = replace(like, spec=spec, given=given, overrides=old.overrides)
        is_finished = self._can_continue(old) and self.earlier.has_ended(old) and not self._doubts(old)
        if not is_finished or not (trial or self._numbers.choose(job, old) == old.job):
            return None
        try:
            value = self.earlier.saved_value(old)
        except LauncherError:
            return None
        self._matcher.claimed.add(old)
        self._folders.take_own(old, job.num)
        compose = functools.partial(self._configs.compose, given, job.num, spec.output_dir)
        return Planned(job, old, trial, True, value, renumbers=self._numbers.take(job, old), compose=compose)

    def _can_continue(self, old: JobRecord) -> bool:
        return self.earlier.is_resumable(old) and not self._folders.has_left(old)

    def _new_record(self, job: Job, same: JobRecord | None, trial: TrialInfo | None) -> JobRecord:
        stem = f"{job.num}-{short(job.fingerprint)}"
        ids = itertools.chain([stem], (f"{stem}-{count}" for count in itertools.count(2)))
        record_id = next(each for each in ids if each not in self._by_id)
        self._by_id[record_id] = record = new_record(record_id, job, self.earlier)
        record.trial, record.replaces = trial, list(dict.fromkeys([same.id, *same.replaces])) if same else []
        return record

    def _doubts(self, record: JobRecord) -> dict[str, str]:
        """Its `suspect_files`, apart from those that are shared on purpose. A requeue has nothing mended to try."""
        shared = self._settings.shared_files or ()
        files = {} if self.earlier.is_requeued else record.suspect_files
        return {path: reason for path, reason in files.items() if not is_shared_on_purpose(path, shared)}

    def _inherited_doubts(self, same: JobRecord) -> dict[str, str]:
        """The files that made this job suspect before, unless it has since finished without using them."""
        earlier = [] if same.has_result else [self._by_id[each] for each in same.replaces[:1] if each in self._by_id]
        return {path: reason for record in (*earlier, same) for path, reason in record.suspect_files.items()}


def new_record(record_id: str, job: Job, earlier: EarlierRuns) -> JobRecord:
    record = JobRecord(
        record_id, job.num, job.overrides, job.fingerprint, os.path.relpath(job.spec.output_dir, earlier.dir)
    )
    record.first_run = record.run = earlier.run
    record.resolved, record.variables, record.config_name = job.resolved, job.variables, job.config_name
    return record
