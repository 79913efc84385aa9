"""`hydra-ddp search --minimize METRIC [options] SCRIPT RANGE...`: `hydra-ddp run`, with short names for a search."""

import argparse
import re
import shlex

from ddp_launcher.cli import run, short_names
from ddp_launcher.errors import LauncherError
from ddp_launcher.program.configs import as_override_value
from ddp_launcher.search.overrides import as_text
from ddp_launcher.settings import parsers
from ddp_launcher.settings.keys import key_of

_PRUNER = "hydra.sweeper.pruner=halving"
_FINALISTS = 3
_UNITS_S = {"s|secs?|seconds?": 1, "m|mins?|minutes?": 60, "h|hrs?|hours?": 3600, "d|days?": 86400}
_PART = r"(\d+(?:\.\d*)?|\.\d+) *([a-z]+) *"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _add_options(parser)
    run.add_arguments(parser)


def _add_options(parser: argparse.ArgumentParser) -> None:
    goal = parser.add_mutually_exclusive_group()
    goal.add_argument(
        "--minimize", metavar="METRIC", action="append", help="a logged or returned name; `value` for a returned number"
    )
    goal.add_argument("--maximize", metavar="METRIC", action="append", help="the same, if higher is better")
    parser.add_argument("--trials", metavar="N", help="the most trials (20, unless there is a budget)")
    parser.add_argument("--budget", metavar="8h", help="the summed run time of the trials")
    parser.add_argument("--prune", action="store_true", help="stop trials early that fall behind")
    parser.add_argument(
        "--for-each", metavar="A,B", action="append", help="keys whose combinations each get a search of their own"
    )
    parser.add_argument(
        "--mean-over", metavar="KEY", action="append", help="a key such as seed, over which results are averaged"
    )
    parser.add_argument(
        "--confirm", metavar="OVERRIDE", action="append", help="run the finalists again, as with 'seed=range(100,105)'"
    )
    parser.add_argument("--finalists", metavar="N", help=f"how many configs are confirmed ({_FINALISTS})")


def execute(arguments: argparse.Namespace) -> None:
    meanings = _meanings(arguments)
    for option, override in [*meanings, *run.meanings(arguments)]:
        short_names.refuse_contradiction(option, override, arguments.words)
    defaults = [f"hydra.sweeper.finalists={_FINALISTS}"] if arguments.confirm and not arguments.finalists else []
    if "hydra/sweeper/sampler" not in map(key_of, arguments.words):
        defaults.append("hydra.sweeper.sampler=prior")
    short_names.spell_out(arguments, [*(override for _, override in meanings), *defaults], _add_options)
    run.execute(arguments, more_options=("--trials", "--budget", "--prune", "--for-each", "--mean-over", "--confirm"))


def _meanings(arguments: argparse.Namespace) -> list[tuple[str, str]]:
    """Each option as it was typed, with an override that it stands for."""
    direction = "maximize" if arguments.maximize else "minimize"
    metric, *others = getattr(arguments, direction) or [""]
    if others:
        raise LauncherError(f"--{direction} takes one metric. For several, see hydra.sweeper.metric and direction.")
    if not metric:
        raise LauncherError(
            f"hydra-ddp search needs --minimize METRIC or --maximize METRIC, before {arguments.script}. "
            "For a number that the task returns, the name is `value`."
        )
    goal = f"--{direction} {metric}"
    found = [
        ("hydra-ddp search", "hydra/sweeper=ddp_optuna"),
        (goal, f"hydra.sweeper.direction={direction}"),
        (goal, f"hydra.sweeper.metric={'null' if metric == 'value' else as_text(metric)}"),
    ]
    for option, setting, text in (
        ("trials", "n_trials", arguments.trials),
        ("finalists",) * 2 + (arguments.finalists,),
    ):
        if text is not None:
            found.append(
                (f"--{option} {text}", f"hydra.sweeper.{setting}={parsers.whole(1).check(f'--{option}', text)}")
            )
    if arguments.budget is not None:
        found.append((f"--budget {arguments.budget}", f"hydra.sweeper.budget_s={seconds_in(arguments.budget):.12g}"))
    if arguments.prune:
        found.append(("--prune", _PRUNER))
    for option, setting, texts in (
        ("--for-each", "sweeper.for_each", arguments.for_each),
        ("--mean-over", "launcher.mean_over", arguments.mean_over),
    ):
        if texts:
            text = ",".join(each.strip("[], ") for each in texts)
            keys = parsers.KEYS.check(option, re.split(r" *, *| +", text))
            found.append((f"{option} {text}", f"hydra.{setting}=[{','.join(map(as_text, keys))}]"))
    if arguments.confirm:
        entries = ",".join(map(_final_param, arguments.confirm))
        found.append((f"--confirm {shlex.join(arguments.confirm)}", f"++hydra.sweeper.final_params={{{entries}}}"))
    return found


def seconds_in(duration: str) -> float:
    text = duration.strip().lower()
    if clock := re.fullmatch(r"(\d+):([0-5]\d):([0-5]\d)", text):
        text = "{}h{}m{}s".format(*clock.groups())
    parts = re.findall(_PART, text) if re.fullmatch(f"(?:{_PART})+", text[:100]) else []
    units = [next((size for names, size in _UNITS_S.items() if re.fullmatch(names, unit)), 0) for _, unit in parts]
    if not all(units) or not (
        seconds := sum(float(number) * size for (number, _), size in zip(parts, units, strict=True))
    ):
        raise LauncherError(f"--budget {duration} is not valid. Give a time with its unit, such as 8h, 90min or 1h30m.")
    return seconds


def _final_param(override: str) -> str:
    key, _, value = override.strip().partition("=")
    if not (value and re.fullmatch(r"\+{0,2}[\w./@-]+", key, re.ASCII)):
        raise LauncherError(f"--confirm {override} is not valid. Give fresh seeds, such as 'seed=range(100,105)'.")
    return f"{key}:{as_override_value(value)}"
