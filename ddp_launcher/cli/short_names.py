"""Options that only stand for overrides. They become words of the command, so a resume can replace each."""

import argparse
import sys
from collections.abc import Callable, Sequence

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from ddp_launcher.errors import LauncherError
from ddp_launcher.restart.command_line import add_overrides
from ddp_launcher.settings.keys import key_of


def refuse_contradiction(option: str, override: str, words: Sequence[str]) -> None:
    """`option` is as the user has typed it, and stands for `override`."""
    for word in words:
        if key_of(word) == key_of(override) and _meaning(word) != _meaning(override):
            raise LauncherError(f"{option} means {override.lstrip('+')}, and the command has {word}. Leave one out.")


def spell_out(
    arguments: argparse.Namespace, overrides: Sequence[str], add_options: Callable[[argparse.ArgumentParser], None]
) -> None:
    """Makes this process's command `hydra-ddp run` with these overrides, and without the options of `add_options`."""
    typed = set(map(key_of, arguments.words))
    before_words = sys.argv[: len(sys.argv) - len(arguments.words)]
    script_at = max(at for at, word in enumerate(before_words) if word == arguments.script)
    add_options(parser := argparse.ArgumentParser(add_help=False, allow_abbrev=False))
    _, other_options = parser.parse_known_args(sys.argv[2:script_at])
    script = add_overrides(
        [arguments.script, *arguments.words], [each for each in overrides if key_of(each) not in typed]
    )
    arguments.words, command = script[1:], ["run", *other_options, *script]
    sys.orig_argv[-len(sys.argv[1:]) :] = sys.argv[1:] = command


def _meaning(override: str) -> object:
    """The same for `a`, `'a'` and `[a]`, and for 60 and 60.0."""
    try:
        value = OverridesParser.create().parse_override(override).value()
    except HydraException:
        return override
    return value if isinstance(value, list) else [value]
