"""The shell script that Slurm runs: the user's `setup` lines, and then our batch step."""

import shlex
import subprocess
from collections.abc import Sequence

from ddp_launcher.errors import LauncherError

# `set -e` would not do. It misses `cd missing && source env.sh`, and it stops inside `module`, `conda` and sourced
# files, whose commands may fail without harm. Functions do not inherit the ERR trap, and BASH_SOURCE shows a file.
_HEAD = """\
#!/bin/bash
trap '' USR2  # until Python sets its handler
_ddp_fail() {
    printf 'hydra.launcher.setup has failed with exit code %s, so no job was run:\\n  %s\\n' "$1" "$_ddp_line"
    echo 'If that line may fail, end it with `|| true`.'
    exit "$1"
}
trap '_ddp_code=$?; ((${#BASH_SOURCE[@]} > 1)) || _ddp_fail $_ddp_code' ERR
"""


def batch_script(setup: Sequence[str], step: Sequence[str]) -> str:
    lines = [f'_ddp_line={shlex.quote(command)}\neval "$_ddp_line"\n' for command in shell_commands(setup)]
    return f"{_HEAD}{''.join(lines)}exec {shlex.join(step)}\n"


def shell_commands(setup: Sequence[str]) -> list[str]:
    """Joins the lines that form one command, such as those from `if` to `fi`."""
    commands, lines, problem = [], [], ""
    for line in setup:
        lines.append(line)
        text = "\n".join(lines)
        check = ["/bin/bash", "--norc", "-O", "extglob", "-nc", text]  # it only parses
        problem = subprocess.run(check, env={}, capture_output=True, errors="replace").stderr
        if not (problem or line.endswith("\\")):
            commands.append(text)
            lines = []
    if lines:
        raise LauncherError(f"hydra.launcher.setup is no valid bash from {lines[0]!r} on. {problem}".strip())
    return commands
