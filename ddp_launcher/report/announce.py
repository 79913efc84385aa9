"""What the console says for each of the coordinator's events."""

import logging

from ddp_launcher.coordinator import events
from ddp_launcher.protocol.node import Output, ProgressBar, Prompt
from ddp_launcher.report.console import Console

log = logging.getLogger(__name__)


def announce(console: Console, event: events.SweepEvent) -> None:
    match event:
        case Output() | ProgressBar() | Prompt():
            console.show_rank(event)
        case events.JobStarting(job, _, ranks, port, hosts, devices):
            hosts = hosts if event.is_on_cluster else []
            details = [f"{ranks} rank{'s' * (ranks > 1)}", f"port {port}"]
            details += [f"{label} {','.join(names)}" for label, names in (("on", hosts), ("devices", devices)) if names]
            log.info(f"{job.title} started: {', '.join(details)}")
        case events.FailureFound(_, report):
            console.write(report, is_stderr=True)
        case events.JobQueued(job, retried_failure, starts) if retried_failure:
            console.forget_progress(job.num)
            log.warning(f"{job.title} starts again, as attempt {starts + 1}")
        case events.JobHeld(job) | events.JobEnded(job):
            console.forget_progress(job.num)
        case events.JobDoubted(job, suspicion, is_first) if is_first:
            log.warning(f"{job.title} {suspicion.reason}. It runs to its end, and is then suspect.")
        case events.Notice(text):
            log.warning(text)
