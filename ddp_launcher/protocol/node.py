"""Between the coordinator and a node: commands go to the node, and events come back."""

import os
import signal
import sys
from dataclasses import dataclass, field
from datetime import datetime

from ddp_launcher.lifecycle import StopReason
from ddp_launcher.protocol.files import FileUsed
from ddp_launcher.protocol.watch import Look, Seen
from ddp_launcher.system.extras import ExtraOff

METRICS_FILE = "metrics.jsonl"


@dataclass(frozen=True)
class NodeInfo:
    name: str  # the node's id, unique in the sweep
    devices: tuple[str, ...]
    cores: int
    tasks: int  # how many launchers the engine has started on this node
    address: str  # where other nodes reach this one
    chose_devices: bool = False  # `hydra.launcher.devices` is set, so an empty list hides the node's GPUs
    most_ranks: int = sys.maxsize  # how many ranks the ulimits let it run at once
    limit: str = ""  # names the ulimit behind `most_ranks`
    is_real: bool = True  # False for a placeholder for nodes that an engine has yet to grant


@dataclass(frozen=True)
class Terminal:
    """What ranks get of the launcher's terminal."""

    size: tuple[int, int] | None  # rows and columns; if set, the ranks write to a terminal too
    stdin: str | None  # the path of the terminal device that ranks may read


@dataclass(frozen=True)
class JobSpec:
    """What is equal on all ranks and attempts of a job."""

    num: int
    run_id: str
    config: bytes
    output_dir: str
    env_set: dict[str, str]
    init_process_group: bool
    backend: str
    devices_per_rank: int
    max_restarts: int
    terminal: Terminal | None = None
    watched_metric: str | None = None  # the pruner's metric: `log_metrics` waits for an answer to each value
    collect_metrics: bool = True
    objectives: tuple[str, ...] = ()  # the metrics that a search ranks by
    original: tuple[str, list[str]] | None = None  # in a rerun: the original job's folder, and its `found_files`

    def console_log(self, rank: int, restart_count: int) -> str:
        attempt = f".restart{restart_count}" if restart_count else ""
        return os.path.join(self.output_dir, "console", f"rank{rank}{attempt}.log")


@dataclass(frozen=True)
class NodeShare:
    """One node's part of an attempt."""

    group_rank: int
    group_world_size: int
    ranks: range
    world_size: int
    devices: tuple[str, ...] | None  # None where there are no devices to lease or to hide
    threads: int
    waits_for_turn: bool = False  # the node locks its devices only after a `Locked` command
    barred: tuple[str, ...] = ()  # the node may take other devices than the planned ones, but none of these


# Commands, from the coordinator to a node.


@dataclass(frozen=True)
class Warm:
    """Start a fork server for a job that is still to come."""

    env_set: dict[str, str]
    threads: int


@dataclass(frozen=True)
class Prepare:
    """Get a fork server ready and, on rank 0's node, hold a port."""

    job: JobSpec
    share: NodeShare
    base_port: int | None


@dataclass(frozen=True)
class Stamp:
    """How the job store has recorded an attempt's start."""

    record_file: str
    started_at: float
    attempt: int = 1  # of the job, over all runs of the sweep


@dataclass(frozen=True)
class Start:
    master_addr: str
    master_port: int
    restart_count: int
    now: datetime  # what `${now:}` shows
    resolved: bytes | None  # an earlier attempt's `Resolved.values`
    stamp: Stamp
    is_on_cluster: bool  # if so, a node may be lost, and may not see the leader's files


@dataclass(frozen=True)
class Stop:
    """The one way to stop an attempt. Ranks that still live after `grace_s` are killed."""

    reason: StopReason
    grace_s: float
    signum: int = signal.SIGTERM  # the signal that asks the ranks to leave; pruning sends no signal
    question: int = 0  # `Metrics.question` of the `log_metrics` call that caused the pruning; 0 if no call did


@dataclass(frozen=True)
class Locked:
    """A node holds its devices and port for a job on several nodes: an event from it, and a command to the next.

    All sweeps go through the nodes in the order of their names, so no two can wait for each other.
    """


@dataclass(frozen=True)
class Signal:
    signum: int


@dataclass(frozen=True)
class Release:
    """No peer needs rank 0's store any more."""


@dataclass(frozen=True)
class Resolved:
    """What custom resolvers gave: an event from a rank, and a command to rank 0 or, if it is from there, to all."""

    rank: int
    values: bytes


@dataclass(frozen=True)
class EndAnswer:
    """The answer to `TaskEnded`."""

    is_final: bool  # if not, `on_job_end` is left to a later attempt or to the launcher
    failure: str | None = None


@dataclass(frozen=True)
class ContinueTrial:
    """The pruner lets the job go on."""

    answered: int  # the `Metrics.question` that this answers


Command = Warm | Prepare | Start | Stop | Locked | Signal | Release | Resolved | EndAnswer | ContinueTrial | Look


@dataclass(frozen=True)
class ToNode:
    attempt_id: int | None  # None: for the whole node
    command: Command


# Events, from a node to the coordinator.


@dataclass(frozen=True)
class Prepared:
    port: int  # 0 on all nodes but rank 0's
    threads: int | None = None
    versions: dict[str, str] = field(default_factory=dict)
    devices: tuple[str, ...] = ()  # not the planned ones, if another sweep has those


@dataclass(frozen=True)
class OtherProgram:
    """A process outside the sweep computes on one of the attempt's devices. It comes before a failed rank's report."""

    device: str
    pid: int
    description: str
    memory: int  # in bytes; 0 if the driver does not tell


@dataclass(frozen=True)
class Imported:
    """The user's files that a rank has imported by the end of its script."""

    files: frozenset[str]


@dataclass(frozen=True)
class RankWarning:
    """A rank's or a worker's warning. The sweep shows each text once."""

    text: str


@dataclass(frozen=True)
class Joining:
    """A rank waits for all the others to form a group."""

    rank: int


@dataclass(frozen=True)
class Metrics:
    """From rank 0's `log_metrics`."""

    step: int
    values: dict[str, float]
    line: bytes | None  # on a cluster, the line that the leader appends to the metrics file
    question: int | None  # if the rank waits for the pruner: the number of this call among such calls, from 1
    is_repeat: bool = False  # for the search alone: an earlier message has brought these values to the record
    # False if we have counted the step in a later attempt, which may have begun anew or at a checkpoint.
    has_known_step: bool = True


@dataclass(frozen=True)
class Collected:
    """From a rank's framework or tracker. Without values, it tells the supervisor that the training goes on."""

    step: int | None
    values: dict[str, float]  # the last of each name
    lines: bytes | None  # as `Metrics.line`
    best_by: dict[str, str]  # see `JobRecord.best_by`


@dataclass(frozen=True)
class GpuUsage:
    memory_mb: int  # the peak on the fullest card
    total_memory_mb: int | None  # the size of that card; None if it shares the host's memory
    use_percent: int | None  # the mean over time and cards; None if the cards were shared, or do not tell
    cards: int


@dataclass(frozen=True)
class Usage:
    """What the attempt's processes on this node have used so far. The last one comes before `Ended`."""

    memory_mb: int  # the peak in the host's RAM
    gpu: GpuUsage | None


@dataclass(frozen=True)
class Pruned:
    """The user's code has raised `optuna.TrialPruned` in this rank. A rank that the pruner stops does not send it."""

    rank: int


@dataclass(frozen=True)
class Signalled:
    """A signal that was not part of a `Stop` has cut this rank's task short. It comes before the rank's own report.

    If the signal kills the rank in its exit handlers, this comes after that report, and before `Exited`.
    """

    rank: int
    signum: int


@dataclass(frozen=True)
class TaskEnded:
    """Rank 0 asks what to tell `on_job_end`. Only an app that has callbacks sends this."""

    stopped: bool = False


@dataclass(frozen=True)
class CallingCallbacks:
    pass


@dataclass(frozen=True)
class Value:
    pickled: bytes
    text: str
    json: str | None  # only if JSON gives back exactly the value
    plain: str | None = None  # otherwise as near as JSON comes, with NaN, and with tensors as numbers


@dataclass(frozen=True)
class Returned:
    rank: int
    formed_group: bool
    value: Value | None = None  # this and `config` come from rank 0 alone
    config: bytes | None = None  # with the task's own changes
    stopped: bool = False  # set by the supervisor: a `Stop` or a signal came before the task's end


@dataclass(frozen=True)
class Raised:
    rank: int
    summary: str
    traceback: str
    pickled: bytes | None  # the exception, if it survives pickling
    stopped: bool = False
    hint: str = ""
    frames: object = None  # as Hydra packs them
    is_consequence: bool = False  # an exit, an interrupt or a lost peer's error, any of which a stop may cause


@dataclass(frozen=True)
class Exited:
    rank: int
    code: int  # negative for a signal
    stderr_tail: str
    stopped: bool


@dataclass(frozen=True)
class Ended:
    """Nothing of the attempt is left on this node."""

    problem: str | None = None
    node_lost: bool = False


@dataclass(frozen=True)
class Output:
    job: int
    rank: int
    is_stderr: bool
    text: str  # whole lines


@dataclass(frozen=True)
class ProgressBar:
    """The current state of a line that a rank keeps rewriting."""

    job: int
    rank: int
    text: str


@dataclass(frozen=True)
class Prompt:
    """The start of a line at which a rank seems to wait for input."""

    job: int
    rank: int
    text: str


Printed = Output | ProgressBar | Prompt
# The events that change the state of an attempt. The coordinator only passes the others on.
AttemptEvent = (
    Prepared
    | Locked
    | OtherProgram
    | Resolved
    | Joining
    | Pruned
    | Signalled
    | TaskEnded
    | CallingCallbacks
    | Seen
    | Returned
    | Raised
    | Exited
    | Ended
)
Event = AttemptEvent | RankWarning | ExtraOff | FileUsed | Imported | Metrics | Collected | Usage | Printed


@dataclass(frozen=True)
class FromNode:
    attempt_id: int
    event: Event
