"""Which earlier job a new one continues, and in what it differs from those that it does not."""

import re
from collections import defaultdict
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import Protocol

from hydra.core.utils import filter_overrides

from ddp_launcher.coordinator.job import Job
from ddp_launcher.history.earlier import EarlierRuns, short
from ddp_launcher.settings.keys import is_under, key_of
from ddp_launcher.store.record import JobRecord, TrialInfo
from ddp_launcher.store.table import request_key, request_of

_PLAIN_VALUE = re.compile(r"[\w.+/-]*")  # it neither refers to another key nor merges into a section


class Configs(Protocol):
    """What planning needs from Hydra. A `saved` config is the one in that job folder."""

    def compose(self, given: Sequence[str], num: int, folder: str | None = None) -> Job: ...

    def is_group(self, key: str) -> bool: ...

    def differing_keys(self, job: Job, saved: str) -> list[str]: ...

    def is_same_apart_from(self, keys: Sequence[str], job: Job, record: JobRecord, saved: str) -> bool: ...

    def paths_into(self, job: Job, folder: str) -> list[Path]:
        """The values of the job's config that lead into this folder, and not into the job's own."""


class Matcher:
    def __init__(self, earlier: EarlierRuns, configs: Configs, ignore_keys: Sequence[str]) -> None:
        self._earlier, self._configs, self._ignore_keys = earlier, configs, ignore_keys
        self.claimed: set[JobRecord] = set()  # the earlier jobs that a job of this run keeps, continues or replaces
        self._by_config: dict[str, list[JobRecord]] = defaultdict(list)
        self._by_overrides: dict[Hashable, list[JobRecord]] = defaultdict(list)
        for record in earlier.standing:
            self._by_config[short(record.fingerprint)].append(record)
            self._by_overrides[self._without_ignored(record.overrides)].append(record)
        self._unchanged: dict[Hashable, Job] = {}  # by `_shape`

    def same_config(self, job: Job, trial: TrialInfo | None) -> JobRecord | None:
        """Of several earlier jobs with this config, the one that would spare the most work."""

        def is_free(old: JobRecord) -> bool:
            return self._is_free(old, job.num, trial)

        same = [old for old in self._by_config[short(job.fingerprint)] if is_free(old) and has_config(old, job)]
        if self._ignore_keys and not any(old.has_result for old in same):
            alike = filter(is_free, self._by_overrides[self._without_ignored(job.overrides)])
            same += [old for old in alike if self._is_same_apart_from(self._ignore_keys, job, old)]
        is_resumable = self._earlier.is_resumable
        return max(same, key=lambda old: (is_resumable(old), old.has_result, old.run, old.job == job.num), default=None)

    def note_unchanged(self, job: Job, old: JobRecord) -> None:
        """For `unchanged_like`: composing has shown that the job still has the earlier one's config."""
        if not (job.depends_on_num or job.builds_variable_names):
            self._unchanged[self._shape(job.given, old)] = job

    def unchanged_like(self, given: Sequence[str], num: int, trial: TrialInfo | None) -> tuple[JobRecord, Job] | None:
        """The earlier job with these overrides, if its config is known to be unchanged, and the job that shows this.

        Jobs of one run that differ only in plain values have read the same files. So if one is unchanged, all are.
        """
        overrides = list(filter_overrides(given))
        found = [
            (old, like)
            for old in self._by_overrides[self._without_ignored(overrides)]
            if self._is_free(old, num, trial) and (like := self._unchanged.get(self._shape(given, old)))
        ]
        # A record without `resolved` takes its digests from the job, so that has to be composed.
        usable = [(old, like) for old, like in found if old.overrides == overrides and old.resolved is not None]
        return usable[0] if usable and len(found) == 1 else None

    def may_share_folder(self, job: Job, old: JobRecord) -> bool:
        """Whether the earlier job's files, such as a checkpoint, are meant for this job too."""
        keys = [*self._ignore_keys, *job.keys_not_in_folder_name]
        return has_config(old, job) or bool(keys and self._is_same_apart_from(keys, job, old))

    def why_new(self, job: Job, occupant: JobRecord | None) -> str:
        """It compares with the earlier job that had the same overrides, or else with the one that had the folder."""
        alike = self._by_overrides[self._without_ignored(job.overrides)]
        request = request_key(job.overrides, job.variables, job.config_name)
        old = max(alike, key=lambda old: (request_of(old) == request, old.run), default=occupant)
        if old is None or has_config(old, job):
            return ""
        keys = self._configs.differing_keys(job, self._earlier.job_folder(old))
        if listed := ",".join(key for key in keys if not is_under(key, self._ignore_keys)):
            advice = f" (if that changes no result, hydra.launcher.ignore_keys=[{listed}] keeps the earlier job)"
            remark = f"is new, since its config differs from that of the earlier job {old.job} in {listed}"
            return remark + advice if alike else remark
        return f"is new, since its variables or references differ from the earlier job {old.job}'s" if alike else ""

    def _is_free(self, old: JobRecord, num: int, trial: TrialInfo | None) -> bool:
        is_same_trial = request_of(old) == (trial.search, num) if trial else not old.trial
        return is_same_trial and old not in self.claimed

    def _shape(self, given: Sequence[str], old: JobRecord) -> Hashable:
        def without_plain_value(line: str) -> str:
            key, _, value = line.partition("=")
            is_more_than_a_value = key_of(key).startswith("hydra") or self._configs.is_group(key)
            return key if _PLAIN_VALUE.fullmatch(value) and not is_more_than_a_value else line

        return old.first_run, old.variables, old.config_name, old.world_size, *map(without_plain_value, given)

    def _is_same_apart_from(self, keys: Sequence[str], job: Job, old: JobRecord) -> bool:
        return self._configs.is_same_apart_from(keys, job, old, self._earlier.job_folder(old))

    def _without_ignored(self, overrides: Sequence[str]) -> Hashable:
        return frozenset(line.lstrip("+") for line in overrides if not is_under(key_of(line), self._ignore_keys))


def has_config(record: JobRecord, job: Job) -> bool:
    return short(record.fingerprint) == short(job.fingerprint) and record.resolved in (None, job.resolved)
