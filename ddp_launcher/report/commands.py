"""The commands that a user is shown for a sweep that goes on without their terminal."""

import shlex
from pathlib import Path


def how_to_reach(sweep_dir: Path) -> str:
    folder = shlex.quote(str(sweep_dir))
    return f"To watch it, or to stop it:\n  hydra-ddp status --watch {folder}\n  hydra-ddp cancel {folder}"
