"""What the coordinator, the nodes, the supervisors and the ranks tell each other.

User objects travel as bytes inside these records, so that only ranks and the leader unpickle them.
"""

import os
import sys
from dataclasses import dataclass, field
from datetime import datetime

METRICS_FILE = "metrics.jsonl"


@dataclass(frozen=True)
class Script:
    """The part of `__main__` that ranks run."""

    path: str
    module: str | None  # its name under `python -m`
    source: bytes
    code: bytes  # marshalled
    launcher_only: frozenset[str]  # names that the rest of the script binds
    argv: list[str]  # this and `cwd` are as before the script's first line
    cwd: str
    is_whole: bool = False  # with run_in_ranks=script
    added_paths: tuple[str, ...] = ()  # what it added to sys.path in the launcher, and will add again
    overrides: tuple[str, ...] = ()  # what it gave Hydra in the launcher


@dataclass(frozen=True)
class Libraries:
    """What a fork server imports ahead of the ranks."""

    modules: list[str]
    late: list[str]  # those that a cold rank would import only during the task
    excluded: frozenset[str]  # those that only a rank may import
    requested: frozenset[str]  # named in `preload`
    # Variables that a whole script sets before it imports the first of them, and after it has imported the last.
    set_before: dict[str, str] = field(default_factory=dict)
    set_after: frozenset[str] = frozenset()


@dataclass(frozen=True)
class Program:
    """The user's program, captured once, as plain data."""

    argv: list[str]
    path: list[str]
    cwd: str
    script: Script | None
    task: bytes | None  # None: a whole script brings its own
    sources: dict[str, bytes]  # the user's modules by file name, compressed
    torch_state: dict[str, str]  # seeds and settings that the launcher's process has
    context: bytes
    singletons: bytes
    resolvers: dict[str, bytes]
    libraries: Libraries
    open_files: int  # its soft limit


@dataclass(frozen=True)
class Terminal:
    """What ranks get of the launcher's terminal."""

    size: tuple[int, int] | None  # rows and columns; with it, their output is a terminal too
    stdin: str | None  # the device that they may read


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
    watched_metric: str | None = None  # a pruner answers each value of it

    def console_log(self, rank: int, restart_count: int) -> str:
        attempt = f".restart{restart_count}" if restart_count else ""
        return os.path.join(self.output_dir, "console", f"rank{rank}{attempt}.log")


@dataclass(frozen=True)
class Share:
    """One node's part of an attempt."""

    group_rank: int
    group_world_size: int
    ranks: range
    world_size: int
    devices: tuple[str, ...] | None  # None where there are no devices to lease or to hide
    threads: int
    waits_for_turn: bool = False  # before it locks its devices; see `Locked`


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
    share: Share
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
    is_on_cluster: bool  # so a node may be lost, and may not see the leader's files


@dataclass(frozen=True)
class Stop:
    signum: int
    grace_s: float
    dump_stacks: bool = False
    warn: bool = False  # ranks that handle SIGUSR2 or SIGUSR1 get that first, and `signum` after half the grace
    # The one that the pruner answers with this stop. A rank that has asked the one before has half the grace to ask it.
    question: int = 0


@dataclass(frozen=True)
class Locked:
    """A node has locked its devices for a job that spans several: an event from it, and a command to the next.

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
    """What custom resolvers gave on rank 0: an event from there, and a command to the other ranks."""

    values: bytes


@dataclass(frozen=True)
class Verdict:
    """The answer to `TaskEnded`."""

    is_final: bool  # if not, `on_job_end` is left to a later attempt or to the launcher
    failure: str | None = None


@dataclass(frozen=True)
class GoOn:
    """The pruner has seen this many of the job's values, and lets it go on."""

    answered: int


@dataclass(frozen=True)
class HangUp:
    """Some rank of a pruned job has not left its task, and may be waiting for the others in a collective."""


Command = Warm | Prepare | Start | Stop | Locked | Signal | Release | Resolved | Verdict | GoOn | HangUp


# Events, from a node to the coordinator.


@dataclass(frozen=True)
class Prepared:
    port: int  # 0 on all nodes but rank 0's
    threads: int | None = None
    versions: dict[str, str] = field(default_factory=dict)
    devices: tuple[str, ...] = ()  # not the planned ones, if another sweep has those


@dataclass(frozen=True)
class Caution:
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
    line: bytes | None  # for the metrics file, if the rank has left that to the leader
    question: int | None  # counts from 1, if the rank waits for the pruner


@dataclass(frozen=True)
class Pruned:
    """A rank is leaving its task because the job is pruned. If that is news, the task has raised TrialPruned."""

    rank: int


@dataclass(frozen=True)
class Lagging:
    """A rank of a pruned job is left to come to the `log_metrics` at which rank 0 has left. See `Stop.question`."""

    rank: int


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
    stopped: bool = False  # set by the supervisor: the rank had been asked to stop


@dataclass(frozen=True)
class Raised:
    rank: int
    summary: str
    traceback: str
    pickled: bytes | None  # the exception, if it survives pickling
    stopped: bool = False
    hint: str = ""
    frames: object = None  # as Hydra packs them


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
class Progress:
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


Printed = Output | Progress | Prompt
Event = (
    Prepared
    | Locked
    | Caution
    | Metrics
    | Pruned
    | Lagging
    | Joining
    | Resolved
    | Printed
    | TaskEnded
    | CallingCallbacks
    | Returned
    | Raised
    | Exited
    | Ended
)


@dataclass(frozen=True)
class Envelope:
    """A command or an event on its way between the coordinator and a node."""

    attempt_id: int | None  # None: for the whole node
    message: Command | Event


# Within a node.


@dataclass(frozen=True)
class Assignment:
    """All that one rank needs."""

    program: Program
    job: JobSpec
    start: Start
    rank: int
    world_size: int
    has_devices: bool
    environment: dict[str, str]
    cold_command: list[str]
    is_shown: bool  # on the console


@dataclass(frozen=True)
class GoingOn:
    """A rank's task has returned, and its script goes on. This is its result if it then leaves by os._exit(0)."""

    returned: Returned


@dataclass(frozen=True)
class WaitingForPruner:
    """A rank asks its supervisor for a `GoOn` that covers this question."""

    question: int


@dataclass(frozen=True)
class Started:
    pids: list[int]


@dataclass(frozen=True)
class Preload:
    """A fork server's orders. With `warm` off it imports nothing, and its ranks exec a new interpreter."""

    warm: bool
    libraries: Libraries
    per_rank: frozenset[str]
    open_files: int
    is_final: bool = True  # if not, further libraries follow; see node/fork_server/head_start.py


@dataclass(frozen=True)
class Preloaded:
    unsafe: dict[str, str]  # module -> why ranks must import it themselves; any entry spoils the fork server
    failed: dict[str, str]  # module -> its error


@dataclass(frozen=True)
class DependsOn:
    """Asks a fork server whether its imports may have read a variable."""

    name: str


@dataclass(frozen=True)
class Fork:
    """Asks a fork server for a supervisor. The supervisor's end of a connection follows."""


@dataclass(frozen=True)
class KillOrphans:
    """Asks a fork server to end what a dead supervisor has left."""

    supervisor: int


# Between launchers.


@dataclass(frozen=True)
class NodeInfo:
    name: str  # its id: unique in the sweep
    devices: tuple[str, ...]
    cores: int
    tasks: int  # launchers that the engine started on it
    address: str  # where other nodes reach it
    chose_devices: bool = False  # by the `devices` setting, so that an empty pool hides those that it has
    most_ranks: int = sys.maxsize  # at once, under `limit`
    limit: str = ""
    is_real: bool = True  # else it only stands for those that an engine is to grant


@dataclass(frozen=True)
class Serve:
    """Makes a follower its host's node. It gets the cores of all the host's tasks."""

    info: NodeInfo
    cpus: frozenset[int]


@dataclass(frozen=True)
class RollCall:
    """A follower sends it straight back."""


@dataclass(frozen=True)
class Finish:
    exit_code: int
    reason: str


@dataclass(frozen=True)
class Leaving:
    reason: str
