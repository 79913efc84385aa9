"""The trials that a resumed search has in its records."""

import secrets
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from ddp_launcher.errors import LauncherError
from ddp_launcher.history.earlier import EarlierRuns
from ddp_launcher.search.space import SearchSpace
from ddp_launcher.search.trial import Trial
from ddp_launcher.store.record import JobRecord, TrialInfo


@dataclass(frozen=True)
class EarlierTrial:
    trial: Trial
    records: list[JobRecord]  # a repeat that never started has none


class JobNumbers:
    """What all cells of a sweep share: the id of the search, and the numbers of new jobs."""

    def __init__(self, runs: EarlierRuns) -> None:
        infos = [record.trial for record in runs.resumable_search() if record.trial]
        self.search_id = infos[0].search if infos else secrets.token_hex(4)
        self.next = max((info.first_job + info.repeats for info in infos), default=0)

    def take(self, count: int) -> range:
        self.next += count
        return range(self.next - count, self.next)


class EarlierSearch:
    """Of one cell."""

    def __init__(self, runs: EarlierRuns, space: SearchSpace, cell: Sequence[str] = ()) -> None:
        self._space = space
        self.records = [record for record in runs.resumable_search() if record.cell == tuple(cell)]
        infos = [record.trial for record in self.records if record.trial]
        if infos and infos[0].space != space.lines:
            of_cell = f"of {' '.join(cell)} " if cell else ""
            raise LauncherError(
                f"hydra.launcher.resume=true continues a search {of_cell}over {' '.join(infos[0].space)}, and this one "
                f"is over {' '.join(space.lines)}. Use the same space, or another hydra.sweep.dir."
            )
        self.final_runs = [record for record in self.records if record.is_final_run]
        groups = defaultdict(list)
        for record, info in zip(self.records, infos, strict=True):
            if not record.is_final_run:
                groups[info.first_job].append((record, info))
        self.trials = list(map(self._trial, groups.values()))

    def _trial(self, jobs: list[tuple[JobRecord, TrialInfo]]) -> EarlierTrial:
        records = [record for record, _ in jobs]
        info = max((info for _, info in jobs), key=lambda info: len(info.rungs))  # that of the repeat judged last
        # Each value is spelt as the record has it, so that the job gets the same config again.
        own = (line for line in records[0].overrides if line not in records[0].rerun_overrides)
        written = {line.partition("=")[0]: line for line in own}
        drawn = [written.get(line.partition("=")[0], line) for line in self._space.drawn(info.params)]
        return EarlierTrial(
            Trial(range(info.first_job, info.first_job + len(self._space.repeats)), drawn, info), records
        )
