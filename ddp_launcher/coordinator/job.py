"""A job as it is submitted, and what the coordinator knows of it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from ddp_launcher.coordinator.failure import Failure
from ddp_launcher.coordinator.placement import Demand, Places
from ddp_launcher.lifecycle import JobStatus
from ddp_launcher.protocol.node import JobSpec
from ddp_launcher.system.shortening import JobLabels

_LONGEST_TITLE = 80


@dataclass(frozen=True, slots=True)
class Job:
    spec: JobSpec
    given: Sequence[str]  # the sweeper's overrides
    overrides: list[str]  # as the log and the table show them
    demand: Demand
    timeout_s: float | None
    fingerprint: str
    resolved: str = ""  # this and `fingerprint` identify the job for a resume; see compose/identity.py
    world_size: int = 1  # on the nodes that the sweep began with
    labels: JobLabels | None = None  # knows the other jobs' overrides, and so what a long title must keep
    position: int = 0  # in its batch. A resume may change the job's number, but the sweeper's order stays.
    variables: str | None = None  # a digest of the variables that its config reads, or that an override sets
    config_name: str | None = None  # of the primary config, which `--config-name` chooses
    depends_on_num: bool = False  # its config refers to the job's number
    builds_variable_names: bool = False  # as `${oc.env:DATA_${fold}}` does
    keys_not_in_folder_name: tuple[str, ...] = ()  # Hydra's `exclude_keys`
    reads: frozenset[str] = frozenset()  # the variables whose values are part of its identity
    stall_s: float | None = None
    fails_on_stall: bool = False
    # If a resume runs it in place of a suspect job: that job's `JobRecord.suspect_files`.
    doubted_files: Mapping[str, str] = field(default_factory=dict)

    @property
    def num(self) -> int:
        return self.spec.num

    @property
    def title(self) -> str:
        return describe(self.num, self.overrides, self.labels)


@dataclass(eq=False, slots=True)
class JobState:
    """What lasts from one attempt to the next."""

    job: Job
    restarts_left: int
    # These two are from the job's latest attempt, in any run. They become final if the job does not start again.
    last_status: JobStatus
    last_failure: Failure | None = None
    attempt_id: int | None = None  # None while the job is in the queue
    starts: int = 0
    nodes_lost: int = 0
    failed_on: Places = frozenset()
    resolved: bytes | None = None  # see `protocol.node.Resolved`
    may_still_run: bool = False  # ranks of an earlier attempt may be alive, on a node that we cannot reach
    is_suspect: bool = False  # it holds for later attempts too, which may go on from this one's checkpoint
    callbacks_ran: bool = False  # rank 0 of some attempt has called Hydra's `on_job_end`


def describe(num: int, overrides: Sequence[str], labels: JobLabels | None = None) -> str:
    """A job's title. With `labels`, a long one is shortened, so that the message after it still fits on the line."""
    text = " ".join(overrides)
    if labels and len(text) > _LONGEST_TITLE:
        text = labels.fit(overrides, _LONGEST_TITLE)
    return f"Job {num} ({text})" if text else f"Job {num}"
