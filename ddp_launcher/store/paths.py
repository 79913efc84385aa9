"""Where the launcher's files lie in a job's folder."""

from pathlib import Path


def console_log(output_dir: str, rank: int, restart_count: int) -> Path:
    attempt = f".restart{restart_count}" if restart_count else ""
    return Path(output_dir, "console", f"rank{rank}{attempt}.log")


def failure_report(output_dir: str) -> Path:
    return Path(output_dir, "failure.txt")


def earlier_failures(output_dir: str) -> Path:
    return Path(output_dir, "console", "earlier_failures.txt")
