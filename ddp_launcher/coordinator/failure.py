"""Why an attempt failed, and how to say it."""

import re
import signal
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ddp_launcher import whereabouts
from ddp_launcher.compat.torch.errors import CPP_FRAME, CPP_REASON, LOST_PEER, WATCHDOG_TIMEOUT
from ddp_launcher.lifecycle import JobStatus
from ddp_launcher.protocol import node as m
from ddp_launcher.protocol.watch import RankView
from ddp_launcher.system.process import USER_SIGNALS, describe_exit

# torch puts these into some messages, such as that of `weights_only`. In a file, a table or a page they are noise.
_COLOUR_CODES = re.compile(r"\x1b\[[\d;]*m")
_CRASH = "Fatal Python error"
_GROUP_TWICE = "initialize the default process group twice"
_NO_GROUP = "Default process group has not been initialized"
_SAME_CALLS = "All ranks must make the same calls to torch.distributed, in the same order."
_WAITED = (
    "NCCL's watchdog ends a rank that has waited too long in a collective. "
    "The cause is usually in another rank, which was stuck or slow, or made another call."
)
_MOST_LAST_LINES = 15
_HINTS = (
    (
        r"lightning.*/launchers/multiprocessing\.py[\s\S]*(EADDRINUSE|starts ranks of its own)",
        "Lightning's ddp_spawn, ddp_fork and ddp_notebook cannot start ranks inside a rank. "
        "Use strategy=ddp, with hydra.launcher.nproc_per_node equal to devices.",
    ),
    (
        r"(?i)EADDRINUSE|address already in use",
        "Jobs run side by side, so they cannot all use one fixed port. Leave MASTER_PORT as the launcher has set it, "
        "or name it in hydra.job.env_set, which makes the jobs take turns.",
    ),
    (
        r"collective mismatch|op\.preamble\.length",
        f"{_SAME_CALLS} Look for uneven batches, or unequal tensor sizes.",
    ),
    (
        r"BdbQuit|/pdb\.py\"",
        "The debugger has ended the job. It can prompt only in a sweep of one job, started on a terminal.",
    ),
)


@dataclass(frozen=True)
class Failure:
    summary: str
    rank: int | None = None  # the rank whose log shows the cause
    detail: str = ""
    hint: str = ""
    raised: m.Raised | None = None
    node_lost: bool = False
    # A symptom, such as a lost connection, only shows that another rank or node has failed. Its report may still come.
    is_symptom: bool = False
    needs_other_ranks: bool = False  # the rank has only waited, so its report must say where the others were


def from_exception(raised: m.Raised, where: str, job: m.JobSpec) -> Failure:
    hint = raised.hint or _find_hint(raised.traceback)
    if _GROUP_TWICE in raised.traceback and job.init_process_group:
        hint = "hydra.launcher.init_process_group=true has formed the group already. Set it to false, or drop the call."
    elif _NO_GROUP in raised.traceback and not job.init_process_group:
        hint = "Call init_process_group() in the task, or set hydra.launcher.init_process_group=true."
    return Failure(
        summary=_COLOUR_CODES.sub("", f"rank {raised.rank}{where} {raised.summary}"),
        rank=raised.rank,
        detail=_COLOUR_CODES.sub("", raised.traceback),
        hint=hint,
        raised=raised,
        is_symptom=bool(LOST_PEER.search(raised.traceback)),
    )


def from_exit(exited: m.Exited, where: str, spans_nodes: bool) -> Failure:
    tail = _COLOUR_CODES.sub("", exited.stderr_tail)
    last_words, crash, stacks = tail.rpartition(_CRASH) if _CRASH in tail else (tail, "", "")
    last_words = CPP_FRAME.sub("", last_words)  # the log has them
    last_lines = list(filter(str.strip, last_words.splitlines()))[-_MOST_LAST_LINES:]
    is_abort, summary = exited.code == -signal.SIGABRT, f"rank {exited.rank}{where} {describe_exit(exited.code)}"
    timeouts = WATCHDOG_TIMEOUT.findall(last_words) if is_abort else []
    if is_abort and (reasons := timeouts or CPP_REASON.findall(last_words)):
        summary += f": {reasons[-1][:500]}"
    hints = {
        -signal.SIGKILL: "The launcher did not send it. The usual sender is the kernel, when memory runs out: "
        "see dmesg or the scheduler's memory limit, or lower hydra.launcher.n_jobs.",
        0: "It left no result: return from the task, and do not call os._exit.",
    }
    return Failure(
        summary=summary,
        rank=exited.rank,
        detail="\n".join([*last_lines, *_without_our_frames(crash + stacks)]),
        hint=_WAITED if timeouts else hints.get(exited.code) or _find_hint("\n".join(last_lines)),
        # NCCL's watchdog aborts a rank whose peer has gone, long before we know that a node is lost.
        is_symptom=spans_nodes and is_abort,
        needs_other_ranks=bool(timeouts),
    )


def with_other_ranks(failure: Failure, views: Sequence[RankView]) -> Failure:
    others = whereabouts.describe(views) if views else "They had ended too."
    return replace(failure, detail=f"{failure.detail}\nThe other ranks at that moment:\n{others}")


def _find_hint(error: str) -> str:
    return next((text for pattern, text in _HINTS if re.search(pattern, error)), "")


def _without_our_frames(dump: str) -> list[str]:
    """Takes faulthandler's dump, which has a paragraph for each thread, and one for the extension modules."""
    shown = (text for text in dump.split("\n\n") if not re.search(r"^Extension modules:|/rank/listener\.py", text))
    return [line for line in "\n\n".join(shown).splitlines() if "/ddp_launcher/" not in line]


def from_timeout(timeout_s: float, rank: int) -> Failure:
    return Failure(
        summary=f"ran longer than hydra.launcher.timeout_s={timeout_s:g}",
        rank=rank,
        hint="Each rank's stack at that moment is in its log.",
    )


def from_deadlock(views: Sequence[RankView]) -> Failure:
    hint = f"{_SAME_CALLS} Look for a call under `if rank == 0`, or for uneven batches."
    return Failure(f"deadlock: {whereabouts.summarize(views)}", detail=whereabouts.describe(views), hint=hint)


def from_stall(stall_s: float, views: Sequence[RankView]) -> Failure:
    return Failure(
        summary=f"no progress for hydra.launcher.stall_s={stall_s:g}: {whereabouts.summarize(views)}",
        detail=whereabouts.describe(views),
        hint="hydra.launcher.on_stall=fail has ended the job. If it was only slow, raise stall_s, or let it print.",
    )


def from_signal(signalled: m.Signalled, where: str) -> Failure:
    name = signal.Signals(signalled.signum).name
    summary = f"rank {signalled.rank}{where} got {name} before it had finished"
    hint = f"A task that has handled {name} may have ended early, so it is never done. A resume runs it again."
    return Failure(summary, signalled.rank, hint=hint if signalled.signum in USER_SIGNALS else "")


def from_early_end(ended: int, waiting: int, waiting_ranks_error: str = "") -> Failure:
    return Failure(
        summary=f"rank {ended} ended while rank {waiting} was waiting for it in a collective",
        rank=ended,
        detail=f"Rank {waiting} then {waiting_ranks_error}" if waiting_ranks_error else "",
        hint=f"{_SAME_CALLS} Look for an early return, or uneven batches.",
    )


def describe_program(program: m.OtherProgram) -> str:
    memory = f", with {program.memory / 2**30:.1f} GB" * bool(program.memory)
    return f"process {program.pid} ({program.description}){memory}"


def report(
    title: str,
    failure: Failure,
    log_path: str | None,
    status: JobStatus = JobStatus.FAILED,
    surroundings: Sequence[tuple[str, str]] = (),
) -> str:
    """`surroundings` are further lines, each as a label and a text."""
    detail = [f"  {line}" for line in failure.detail.rstrip().splitlines()]
    notes = [f"  {label}: {text}" for label, text in (*surroundings, ("Hint", failure.hint), ("Log", log_path)) if text]
    return "\n".join([f"{title} {status}: {failure.summary}", *detail, *notes]) + "\n"
