"""What is stored of a job. docs/folder.md describes the format, which is a promise to users."""

from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, TypedDict

from ddp_launcher.lifecycle import JobStatus
from ddp_launcher.protocol.node import METRICS_FILE

FORMAT = 2


class LoggedAttempt(TypedDict):
    launched_at: float | None  # when its launcher started, which tells resumes and Slurm allocations apart
    started_at: float
    seconds: float | None
    status: str  # stays `running` if the launcher is killed
    failure: str | None
    devices: list[str]
    hosts: list[str]
    free_devices: list[str]  # those of its launcher that no job held at its start
    n_jobs: int | None  # the launcher's limit at that time


@dataclass(frozen=True)
class TrialInfo:
    """What a job is within a search. A resume builds the study again from these."""

    search: str  # the search's id
    space: list[str]
    params: dict[str, Any]
    first_job: int  # the repeats of a trial share this number, and so do the runs of a finalist
    repeats: int = 1
    objective: str | None = None  # `hydra.sweeper.objective` when it was drawn
    draw: str | None = None  # for these two, see search/draws.py
    rungs: str = "{}"
    lacks_objective: bool = False  # it is done, and has given no value to rank it by
    cell: list[str] = field(default_factory=list)  # `key=value` for each key of `hydra.sweeper.for_each`
    edges: dict[str, str] = field(default_factory=dict)  # by key, "lower" or "upper" if its value is at that end
    is_own_config: bool = False  # the values are those that the user's config has anyway
    # The rest is for a job of the final round.
    finalist: int | None = None  # the `first_job` of the trial whose config it runs
    final_runs: list[list[str]] = field(default_factory=list)  # the overrides that tell a finalist's jobs apart
    finalists: list[int] = field(default_factory=list)  # all of the latest round that it was chosen for
    superseded_trials: str = ""  # see `table.superseded_trials`, at the time of that choice


@dataclass(eq=False, slots=True)
class JobRecord:
    id: str  # the name of its file, without .json. Unlike its number, it is unique in the folder and never changes.
    job: int
    overrides: list[str]
    fingerprint: str
    folder: str  # relative to the sweep folder, which may be moved
    status: JobStatus = JobStatus.WAITING
    first_run: int = 1  # the start of the sweep that made this record
    run: int = 1  # the latest start that included this job
    attempts: int = 0
    started_at: float | None = None
    seconds: float | None = None
    devices: list[str] = field(default_factory=list)
    value: Any = None
    value_text: str | None = None
    value_file: str | None = None
    failure: str | None = None
    lost_node: bool = False  # that was its failure, which therefore says nothing about its config
    # A digest of what the config's references give.
    resolved: str | None = None  # None if it is not known, so that `fingerprint` alone identifies the config
    replaces: list[str] = field(default_factory=list)  # ids of earlier jobs with its config, which it supersedes
    suspect_files: dict[str, str] = field(default_factory=dict)  # by path, why another job's data may have come from it
    folder_seen: bool = False  # the leader saw the job's folder at the job's end
    world_size: int | None = None
    threads: int | None = None
    hosts: list[str] = field(default_factory=list)
    versions: dict[str, str] = field(default_factory=dict)
    plain_value: str | None = None  # JSON text, which may contain NaN
    metrics: dict[str, float | str] = field(default_factory=dict)  # "nan", "inf" and "-inf" are text
    collected: list[str] = field(default_factory=list)  # those of `metrics` that the script has not logged itself
    # For each metric of a model that the framework keeps for being the best: the metric by which it is the best.
    best_by: dict[str, str] = field(default_factory=dict)
    trial: TrialInfo | None = None
    first_started_at: float | None = None  # the first attempt's start, which `${now:}` shows
    variables: str | None = None  # see `Job.variables`
    config_name: str | None = None  # its primary config
    outdated_in: int | None = None  # in a search: the run which found that this job's config has changed
    rerun_overrides: list[str] = field(default_factory=list)  # those that `rerun --replace` has added to `overrides`
    code: str | None = None  # the name of the archive that holds the user's code; see store/code.py
    imports: list[str] | None = None  # the files of that archive that its ranks have imported, if they have told us
    git_commit: str | None = None
    git_dirty: bool | None = None
    found_files: list[str] = field(default_factory=list)  # what its folder held before its first start
    unmoved: list[str] = field(default_factory=list)  # files that are on their way to `folder`; see history/aside.py
    earlier_metrics: str | None = None  # in .ddp/jobs, once a later job logs into its folder
    step: int | None = None  # of the last logged value
    progress_at: float | None = None  # when the running job last printed, logged a metric or finished a collective
    stall: str | None = None  # where the ranks are, while the job has shown no progress for `stall_s`
    # What the latest attempt has used; None for what could not be measured. A MB is 2**20 bytes.
    peak_memory_mb: int | None = None  # of all its processes, on all nodes
    peak_gpu_memory_mb: int | None = None  # on its fullest card
    gpu_total_memory_mb: int | None = None  # the size of that card
    gpu_use_percent: int | None = None  # the share of the time in which its cards computed
    attempt_log: list[LoggedAttempt] = field(default_factory=list)  # see sweep/attempts.py

    @property
    def has_result(self) -> bool:
        """Such a record never runs again. If its job has to, it gets a new record, which `replaces` this one."""
        return self.status in (JobStatus.DONE, JobStatus.PRUNED, JobStatus.SUSPECT)

    @property
    def is_final_run(self) -> bool:
        return bool(self.trial and self.trial.finalist is not None)

    @property
    def cell(self) -> tuple[str, ...]:
        """Empty, unless the job belongs to a search with `for_each`."""
        return tuple(self.trial.cell) if self.trial else ()

    @property
    def first_job(self) -> int:
        return self.trial.first_job if self.trial else self.job

    def metrics_file(self, sweep_dir: Path) -> Path:
        if self.earlier_metrics:
            return jobs_dir(sweep_dir) / self.earlier_metrics
        return sweep_dir / self.folder / METRICS_FILE

    def as_json(self) -> dict[str, Any]:
        plain = {"status": self.status.value, "trial": self.trial and vars(self.trial)}
        return {"format": FORMAT, **{name: getattr(self, name) for name in FIELDS}, **plain}


FIELDS = [each.name for each in fields(JobRecord)]


def jobs_dir(sweep_dir: Path) -> Path:
    return sweep_dir / ".ddp" / "jobs"
