"""Writing values as Hydra's overrides, and combining lists of overrides."""

import itertools
import re
from collections.abc import Iterable, Sequence

from hydra.core.override_parser.types import Override

from ddp_launcher.errors import LauncherError
from ddp_launcher.program.configs import as_override_value
from ddp_launcher.settings.keys import key_of

# Text that needs no quotes in an override, since Hydra cannot take it for a number, a boolean or null.
_PLAIN_TEXT = re.compile(r"(?!(true|false|null|inf|nan)$)[a-z_][\w./-]*", re.ASCII | re.IGNORECASE)


def merged(*groups: Iterable[str]) -> list[str]:
    """Of two overrides for one key, the later wins, in the place of the earlier."""
    return list({key_of(line): line for line in itertools.chain(*groups)}.values())


def each_value(override: Override, setting: str) -> list[str]:
    """An override for each value of a sweep such as `seed=0,1,2`. The error for an interval names `setting`."""
    if not override.is_sweep_override():
        return [str(override.input_line)]
    values = list(dict.fromkeys(override.sweep_string_iterator())) if override.is_discrete_sweep() else []
    if not values:
        raise LauncherError(
            f"{setting} needs a list of values such as 0,1,2 or range(5), and got {override.input_line}."
        )
    return [f"{override.get_key_element()}={value}" for value in values]


def grid(axes: Iterable[Sequence[str]]) -> list[list[str]]:
    return [list(lines) for lines in itertools.product(*axes)]


def as_text(value: object, *, strict: bool = True) -> str:
    """Written so that the job's config gets exactly this value, with its type. A tuple becomes a list.

    Unless `strict`, what no override can hold is written as Python prints it.
    """
    match value:
        case None:
            return "null"
        case bool():
            return str(value).lower()
        case int() | float():
            return repr(value)
        case str():
            return value if _PLAIN_TEXT.fullmatch(value) else as_override_value(value)
        case list() | tuple():
            return f"[{','.join(as_text(item, strict=strict) for item in value)}]"
        case dict() if all(isinstance(key, int) or _PLAIN_TEXT.fullmatch(str(key)) for key in value):
            return f"{{{','.join(f'{key}:{as_text(item, strict=strict)}' for key, item in value.items())}}}"
    if not strict:
        return str(value)
    raise LauncherError(
        f"hydra.sweeper.custom_search_space drew {value!r}, which no override can hold. "
        "Use numbers, text, booleans, None, or lists and dicts of them."
    )
