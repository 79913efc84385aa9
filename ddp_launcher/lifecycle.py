"""A job's status, and the one table that changes it. The records, the tables and Hydra's results all show that status.

Several things can happen to a running job at once: a rank fails while the user cancels, or Ctrl-C arrives as the
pruner decides. Each of them is looked up in `TRANSITIONS`, so the table also says which one counts.
"""

from enum import Enum, auto


class JobStatus(str, Enum):
    """The values are stored in records, so they never change."""

    WAITING = "waiting"  # in the queue, or never started
    RUNNING = "running"
    DONE = "done"  # the task ran to its own end on every rank
    SUSPECT = "suspect"  # as done, but it may have read another job's file by mistake
    FAILED = "failed"
    INTERRUPTED = "interrupted"  # cut short by a signal or by the end of its allocation; a resume runs it again
    PRUNED = "pruned"
    CANCELLED = "cancelled"

    def __str__(self) -> str:
        return self.value


class Step(Enum):
    """What happens to a job when nothing stops it."""

    QUEUE = auto()  # for a retry, or in a resume
    START = auto()
    FINISH = auto()  # every rank has returned from the task without being asked to stop, and has exited
    DOUBT = auto()  # it has finished, and the file check has found a reason to doubt its result
    TRUST = auto()  # hydra.launcher.shared_files names each file that it was doubted for


class StopReason(Enum):
    """Why a job is stopped before its end."""

    FAILURE = auto()  # a rank or a node has failed
    TIMEOUT = auto()  # hydra.launcher.timeout_s
    STALL = auto()  # hydra.launcher.stall_s, with on_stall=fail
    DEADLOCK = auto()  # no rank can ever go on
    PRUNE = auto()
    CANCEL = auto()  # `hydra-ddp cancel`
    INTERRUPT = auto()  # a signal to the launcher or to a rank, or the early end of the whole sweep
    ALLOCATION_END = auto()  # the scheduler's time limit is near


# The next status, by status and trigger. A trigger that is not listed leaves the status as it is.
TRANSITIONS: dict[JobStatus, dict[Step | StopReason, JobStatus]] = {
    JobStatus.WAITING: {
        Step.START: JobStatus.RUNNING,
        StopReason.FAILURE: JobStatus.FAILED,  # it got no port, or no longer fits on the nodes
        StopReason.CANCEL: JobStatus.CANCELLED,
        StopReason.INTERRUPT: JobStatus.INTERRUPTED,
        StopReason.ALLOCATION_END: JobStatus.INTERRUPTED,
    },
    JobStatus.RUNNING: {
        Step.QUEUE: JobStatus.WAITING,
        Step.FINISH: JobStatus.DONE,
        StopReason.FAILURE: JobStatus.FAILED,
        StopReason.TIMEOUT: JobStatus.FAILED,
        StopReason.STALL: JobStatus.FAILED,
        StopReason.DEADLOCK: JobStatus.FAILED,
        StopReason.PRUNE: JobStatus.PRUNED,
        StopReason.CANCEL: JobStatus.CANCELLED,
        StopReason.INTERRUPT: JobStatus.INTERRUPTED,
        StopReason.ALLOCATION_END: JobStatus.INTERRUPTED,
    },
    JobStatus.FAILED: {Step.QUEUE: JobStatus.WAITING, StopReason.CANCEL: JobStatus.CANCELLED},
    # A stop may reach the ranks after all of them have finished. Their work is then complete.
    JobStatus.INTERRUPTED: {
        Step.QUEUE: JobStatus.WAITING,
        Step.FINISH: JobStatus.DONE,
        StopReason.CANCEL: JobStatus.CANCELLED,
    },
    JobStatus.CANCELLED: {Step.QUEUE: JobStatus.WAITING, Step.FINISH: JobStatus.DONE},
    JobStatus.PRUNED: {},
    JobStatus.DONE: {Step.DOUBT: JobStatus.SUSPECT},
    JobStatus.SUSPECT: {Step.TRUST: JobStatus.DONE},
}


def next_status(status: JobStatus, trigger: Step | StopReason) -> JobStatus:
    return TRANSITIONS[status].get(trigger, status)
