"""The trials that a resumed search has in its records, and whether their configs are still the same."""

import secrets
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass

from ddp_launcher.coordinator.job import Job
from ddp_launcher.errors import LauncherError
from ddp_launcher.results.objective import first_job, is_final_run
from ddp_launcher.search.space import SearchSpace
from ddp_launcher.search.trial import Trial
from ddp_launcher.store.records import JobRecord, latest_search


@dataclass(frozen=True)
class EarlierTrial:
    trial: Trial
    records: list[JobRecord]  # a repeat that never started has none


class Earlier:
    def __init__(self, resumable: Sequence[JobRecord], space: SearchSpace) -> None:
        self._space = space
        self.records = latest_search(resumable)
        saved = [record.trial for record in self.records if record.trial]
        if saved and saved[0]["space"] != space.lines:
            raise LauncherError(
                f"hydra.launcher.resume=true continues a search over {' '.join(saved[0]['space'])}, and this one is "
                f"over {' '.join(space.lines)}. Use the same space, or another hydra.sweep.dir."
            )
        self.search_id: str = saved[0]["search"] if saved else secrets.token_hex(4)
        ends = (first_job(record) + each.get("repeats", 1) for record, each in zip(self.records, saved, strict=True))
        self.next_job: int = max(ends, default=0)
        self.final_runs = [record for record in self.records if is_final_run(record)]
        groups = defaultdict(list)
        for record in self.records:
            if not is_final_run(record):
                groups[first_job(record)].append(record)
        self.trials = [EarlierTrial(self._trial(first, group), group) for first, group in groups.items()]

    def changed_jobs(self, compose: Callable[[Trial, int], Job]) -> set[int]:
        """Composing thousands of jobs takes long, so all are compared only if a job in a sample has changed.

        An edit to a config file, a fixed override or a variable changes every job that reads it. So the sample has a
        job for each combination of config groups, and for each value that is no number and so may interpolate.
        """

        def has_changed(trial: Trial, record: JobRecord) -> bool:
            job = compose(trial, record.job)
            return (job.fingerprint, job.resolved) != (record.fingerprint, record.resolved)

        jobs = [(each.trial, record) for each in self.trials for record in each.records]
        if not any(has_changed(*job) for job in self._sample(jobs)):
            return set()
        return {record.job for trial, record in jobs if has_changed(trial, record)}

    def _sample(self, jobs: list[tuple[Trial, JobRecord]]) -> Iterator[tuple[Trial, JobRecord]]:
        keys = {line.partition("=")[0] for _, record in jobs for line in record.overrides}
        groups = set(filter(self._space.is_config_group, keys))
        seen: set[Hashable] = set()
        for trial, record in jobs:
            pairs = [line.partition("=")[::2] for line in record.overrides]
            files = tuple((key, text if key in groups else "") for key, text in pairs)
            # Jobs of different runs may have been composed from different files.
            traits = {(record.run, files), *(pair for pair in pairs if not _is_number(pair[1]))}
            if traits - seen:
                seen |= traits
                yield trial, record

    def _trial(self, first: int, records: list[JobRecord]) -> Trial:
        # The repeat that the pruner has judged last has the most rungs.
        saved = max((record.trial or {} for record in records), key=lambda each: len(each.get("rungs", "")))
        # Use the record's own overrides, since an earlier release spelt some values differently.
        own = (line for line in records[0].overrides if line not in records[0].rerun_overrides)
        written = {line.partition("=")[0]: line for line in own}
        drawn = [written.get(line.partition("=")[0], line) for line in self._space.drawn(saved["params"])]
        return Trial(range(first, first + len(self._space.repeats)), drawn, saved)


def _is_number(text: str) -> bool:
    try:
        float(text)
    except ValueError:
        return False
    return True
