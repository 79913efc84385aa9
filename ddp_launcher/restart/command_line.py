"""Changing the overrides in a command that has started a sweep, under `python` or under `hydra-ddp run`."""

import re
from collections.abc import Sequence

from ddp_launcher.program.configs import as_override_value
from ddp_launcher.settings.keys import key_of

_OVERRIDE = re.compile(r"\+{0,2}[\w$][\w$./@-]*=.*|~[\w$][\w$./@-]*(=.*)?", re.DOTALL)
# After any other option, a word such as `a=b` may be that option's value.
_OPTION_WITHOUT_VALUE = re.compile(r"-m|--multirun|--|-.*=.*", re.DOTALL)


def add_overrides(command: Sequence[str], overrides: Sequence[str]) -> list[str]:
    """Puts them after the command's last override, since Hydra's parser wants all overrides side by side."""
    end = max(_override_positions(command), default=len(command) - 1) + 1
    return [*command[:end], *overrides, *command[end:]]


def replace_overrides(command: Sequence[str], overrides: Sequence[str]) -> list[str]:
    """If the command has an override for the same key, the new one takes its place, and `~KEY` takes it out."""
    words = list(command)
    for override in overrides:
        same = [at for at in _override_positions(words) if key_of(words[at]) == key_of(override)]
        if not same:
            words = add_overrides(words, [override])
            continue
        old = words[same[-1]]
        is_taken_out = override.startswith("~") and not old.startswith("~")
        words[same[-1] : same[-1] + 1] = [] if is_taken_out else [in_place_of(old, override)]
        words = [word for at, word in enumerate(words) if at not in same[:-1]]
    return words


def in_place_of(old: str, new: str) -> str:
    """If the old override has added its key to the config with `+`, the new one has to do that too."""
    pluses = len(old) - len(old.lstrip("+"))
    return new if new.startswith(("+", "~")) else "+" * pluses + new


def folder_override(sweep_dir: str, *, is_run_dir: bool) -> str:
    """With `is_run_dir`, the sweep is a single job in `hydra.run.dir`. See `sweep_setup.use_run_dir`."""
    value = sweep_dir if re.fullmatch(r"/[\w./-]*", sweep_dir, re.ASCII) else as_override_value(sweep_dir)
    return f"hydra.{'run' if is_run_dir else 'sweep'}.dir={value}"


def _override_positions(command: Sequence[str]) -> list[int]:
    return [
        at
        for at in range(1, len(command))
        if _OVERRIDE.fullmatch(command[at])
        and (not command[at - 1].startswith("-") or _OPTION_WITHOUT_VALUE.fullmatch(command[at - 1]))
    ]
