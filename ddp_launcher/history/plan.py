"""Deciding each job of a run before it is submitted: its record, number and folder, and whether it has to run at all.

Planning changes nothing. `SweepFolder` carries a plan out, and `hydra.launcher.dry_run` only lists it.
"""

import functools
import itertools
import os
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from ddp_launcher.coordinator.job import Job
from ddp_launcher.coordinator.shared_files import is_shared_on_purpose
from ddp_launcher.errors import LauncherError
from ddp_launcher.history.earlier import EarlierRuns, short
from ddp_launcher.history.job_folders import JobFolders
from ddp_launcher.history.numbers import Numbers
from ddp_launcher.settings.keys import is_under
from ddp_launcher.settings.schema import SweepSettings
from ddp_launcher.store.record import JobRecord, TrialInfo
from ddp_launcher.store.table import request_key, request_of

_PLAIN_VALUE = re.compile(r"[\w.+/-]*")  # it neither refers to another key nor merges into a section


class Configs(Protocol):
    """What planning needs from Hydra. A `saved` config is the one in that job folder."""

    def compose(self, given: Sequence[str], num: int, folder: str | None = None) -> Job: ...

    def is_group(self, key: str) -> bool: ...

    def differing_keys(self, job: Job, saved: str) -> list[str]: ...

    def is_same_apart_from(self, keys: Sequence[str], job: Job, record: JobRecord, saved: str) -> bool: ...

    def names_folder(self, job: Job, folder: str) -> bool:
        """Whether a value of the job's config leads into this folder, though the job has another."""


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
        self._ids = {record.id for record in earlier.started}
        self._by_id = {record.id: record for record in earlier.started}
        self._claimed: set[JobRecord] = set()  # the earlier jobs that a job of this run keeps, continues or replaces
        self._by_config: dict[str, list[JobRecord]] = defaultdict(list)
        self._by_overrides: dict[Hashable, list[JobRecord]] = defaultdict(list)  # without those for `ignore_keys`
        for record in earlier.standing:
            self._by_config[short(record.fingerprint)].append(record)
            self._by_overrides[self._not_ignored(record.overrides)].append(record)
        self._unchanged: dict[Hashable, Job] = {}  # by `_shape`, a job that was composed and then kept

    def expect(self, batch: Mapping[int, Sequence[str]]) -> bool:
        """Takes overrides by job number. Returns whether all these jobs must be planned before the first starts."""
        self._numbers.expect(1 + max(batch, default=-1))
        return self._folders.note_inputs(list(batch.values()))

    def expect_search(self, overrides: Sequence[str]) -> None:
        self._folders.refuse_inputs_at_risk(overrides)

    def plan(
        self, given: Sequence[str], num: int, trial: TrialInfo | None = None, *, must_run: bool = False
    ) -> Planned:
        """`num` is the sweeper's number for the job. A trial keeps it."""
        if not must_run and (kept := self._keep_without_composing(given, num, trial)):
            return kept
        job = self._configs.compose(given, num)
        same = self._same_config(job, trial)
        continued = same if same and self.earlier.is_resumable(same) and not self._folders.has_left(same) else None
        if not trial and (num := self._numbers.choose(job, continued)) != job.num:
            job = self._configs.compose(given, num)
            continued, same = (None, None) if job.depends_on_num else (continued, same)
        self._claimed.update([same] if same else [])
        planned = self._continue(job, continued, trial, must_run) if continued else self._begin(job, same, trial)
        return replace(planned, renumbers=self._numbers.take(planned.job, continued))

    def _same_config(self, job: Job, trial: TrialInfo | None) -> JobRecord | None:
        """The earlier job with this config. Of several, the one that would spare the most work."""

        def is_free(old: JobRecord) -> bool:
            is_own_trial = request_of(old) == (trial.search, job.num) if trial else not old.trial
            return is_own_trial and old not in self._claimed

        same = [old for old in self._by_config[short(job.fingerprint)] if is_free(old) and _has_config(old, job)]
        if (ignored := self._settings.ignore_keys) and not any(old.has_result for old in same):
            others = (old for old in self._by_overrides[self._not_ignored(job.overrides)] if is_free(old))
            same += [old for old in others if self._is_same_apart_from(ignored, job, old)]
        return max(
            same,
            key=lambda old: (self.earlier.is_resumable(old), old.has_result, old.run, old.job == job.num),
            default=None,
        )

    def _continue(self, job: Job, old: JobRecord, trial: TrialInfo | None, must_run: bool) -> Planned:
        """The job has the folder of the earlier job with its config, where the script can find its checkpoint."""
        self._folders.take_own(old, job.num)
        if (folder := self.earlier.job_folder(old)) != job.spec.output_dir:
            job = self._configs.compose(job.given, job.num, folder)
        remark, doubts = "", self._doubts(old)
        if self.earlier.has_ended(old) and not (must_run or doubts):
            try:
                value = self.earlier.saved_value(old)
            except LauncherError as reason:
                remark = f"runs again, since {reason}"
            else:
                self._unchanged[self._shape(job.given, old)] = job
                return Planned(job, old, trial, is_kept=True, value=value)
        job = replace(job, doubted_files=self._inherited_doubts(old))
        if doubts:  # its checkpoint may hold the other job's data, so it begins anew
            moved = self._folders.take_from_earlier(job, old.folder)
            remark = f"runs again, since it {next(iter(doubts.values()))}"
            return Planned(job, self._new_record(job, old, trial), trial, remark=remark, moves_aside=moved)
        is_new = old.has_result or not _has_config(old, job)
        return Planned(job, self._new_record(job, old, trial) if is_new else old, trial, remark=remark)

    def _begin(self, job: Job, same: JobRecord | None, trial: TrialInfo | None) -> Planned:
        """The job has the folder that its config names, unless another job needs that."""
        wanted = job.spec.output_dir
        folder = os.path.relpath(wanted, self.earlier.dir)
        occupants, sharer = self._folders.occupants(folder), self._folders.job_in(folder)
        remark, moved = self._why_new(job, occupants), []
        must_move = not any(self._may_share(job, old) for old in occupants[-1:])
        if sharer is not None or any(map(self.earlier.is_resumable, occupants)):
            other = self._folders.unused(folder, own=same.folder if same else None)
            elsewhere = self._configs.compose(job.given, job.num, os.path.normpath(self.earlier.dir / other))
            if not self._configs.names_folder(elsewhere, wanted):
                owner = f"job {sharer}" if sharer is not None else "an earlier job"
                remark = f"{remark + '. It ' if remark else ''}runs in {other}, since {owner} has the folder {folder}"
                job, folder, occupants = elsewhere, other, []
            elif sharer is not None:
                raise LauncherError(
                    f"Jobs {sharer} and {job.num} would write over each other's files in {wanted}, which their config "
                    "names. Give each job a folder of its own, in hydra.sweep.subdir and in the config."
                )
        self._folders.take_new(job, folder)
        if occupants and must_move:
            moved = self._folders.take_from_earlier(job, folder)
        job = replace(job, doubted_files=self._inherited_doubts(same) if same else {})
        return Planned(job, self._new_record(job, same, trial), trial, remark=remark, moves_aside=moved)

    def _keep_without_composing(self, given: Sequence[str], num: int, trial: TrialInfo | None) -> Planned | None:
        """Jobs of one run that differ only in plain values have read the same files. If one is unchanged, all are."""
        overrides = [line for line in given if not line.lstrip("+~").startswith(("hydra.", "hydra/"))]
        found = [
            (old, like)
            for old in self._by_overrides[self._not_ignored(overrides)]
            if old not in self._claimed and (like := self._unchanged.get(self._shape(given, old)))
        ]
        if len(found) != 1:
            return None
        old, like = found[0]
        is_same_trial = request_of(old) == (trial.search, num) if trial else not old.trial
        is_finished = self.earlier.is_resumable(old) and self.earlier.has_ended(old) and not self._doubts(old)
        if (
            like.depends_on_num
            or like.builds_variable_names
            or old.overrides != overrides
            or old.resolved is None  # such a record takes its digests from the job, and `like` has other ones
            or not (is_same_trial and is_finished)
            or self._folders.has_left(old)
        ):
            return None
        try:
            value = self.earlier.saved_value(old)
        except LauncherError:
            return None
        spec = replace(like.spec, num=old.job, output_dir=self.earlier.job_folder(old), config=b"")
        job = replace(like, spec=spec, given=given, overrides=overrides)
        if not trial and self._numbers.choose(job, old) != old.job:
            return None
        self._claimed.add(old)
        self._folders.take_own(old, job.num)
        compose = functools.partial(self._configs.compose, given, job.num, spec.output_dir)
        return Planned(job, old, trial, True, value, renumbers=self._numbers.take(job, old), compose=compose)

    def _shape(self, given: Sequence[str], record: JobRecord) -> Hashable:
        def without_plain_value(line: str) -> str:
            key, _, value = line.partition("=")
            is_plain = _PLAIN_VALUE.fullmatch(value) and not (
                key.lstrip("+~").startswith("hydra") or self._configs.is_group(key)
            )
            return key if is_plain else line

        setup = record.first_run, record.variables, record.config_name, record.world_size
        return setup, tuple(map(without_plain_value, given))

    def _new_record(self, job: Job, same: JobRecord | None, trial: TrialInfo | None) -> JobRecord:
        stem = f"{job.num}-{short(job.fingerprint)}"
        ids = itertools.chain([stem], (f"{stem}-{count}" for count in itertools.count(2)))
        self._ids.add(record_id := next(each for each in ids if each not in self._ids))
        record = new_record(record_id, job, self.earlier)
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

    def _may_share(self, job: Job, old: JobRecord) -> bool:
        """Whether the earlier job's files, such as a checkpoint, may stay in the folder for this job."""
        keys = [*(self._settings.ignore_keys or ()), *job.keys_not_in_folder_name]
        is_same = _has_config(old, job) or (keys and self._is_same_apart_from(keys, job, old))
        return bool(is_same) and not self._doubts(old)

    def _why_new(self, job: Job, occupants: list[JobRecord]) -> str:
        """Empty unless an earlier job had the same overrides, or had the job's folder."""
        alike = self._by_overrides[self._not_ignored(job.overrides)]
        request = request_key(job.overrides, job.variables, job.config_name)
        old = max(
            alike, key=lambda old: (request_of(old) == request, old.run), default=occupants[-1] if occupants else None
        )
        if old is None or _has_config(old, job):
            return ""
        keys = self._configs.differing_keys(job, self.earlier.job_folder(old))
        if not (keys := [key for key in keys if not is_under(key, self._settings.ignore_keys or ())]):
            return (
                f"is new, since its variables or references give other values than those of job {old.job} did"
                * bool(alike)
            )
        listed = ",".join(keys)
        advice = f" (if that changes no result, hydra.launcher.ignore_keys=[{listed}] keeps the earlier job)"
        return f"is new, since its config differs from that of job {old.job} in {listed}" + advice * bool(alike)

    def _is_same_apart_from(self, keys: Sequence[str], job: Job, old: JobRecord) -> bool:
        return self._configs.is_same_apart_from(keys, job, old, self.earlier.job_folder(old))

    def _not_ignored(self, overrides: Sequence[str]) -> Hashable:
        lines = (line.lstrip("+") for line in overrides)
        return frozenset(
            line for line in lines if not is_under(line.partition("=")[0].lstrip("~"), self._settings.ignore_keys or ())
        )


def new_record(record_id: str, job: Job, earlier: EarlierRuns) -> JobRecord:
    record = JobRecord(
        record_id, job.num, job.overrides, job.fingerprint, os.path.relpath(job.spec.output_dir, earlier.dir)
    )
    record.first_run = record.run = earlier.run
    record.resolved, record.variables, record.config_name = job.resolved, job.variables, job.config_name
    return record


def _has_config(record: JobRecord, job: Job) -> bool:
    return short(record.fingerprint) == short(job.fingerprint) and record.resolved in (None, job.resolved)
