"""Keeping keys and passwords out of the page, which people send around. They are known by their names, or by a URL."""

import os
import re
from collections.abc import Iterable, Iterator
from typing import Any

from ddp_launcher.results.rows import Results

_SECRET_NAME = re.compile(
    r"(api|access|secret|private|auth|license|account|wandb|comet|ssh|subscription)_?key(_id)?$|(^|\.)key$"
    r"|(?<!eos_)(?<!bos_)(?<!pad_)(?<!unk_)(?<!sep_)(?<!cls_)(?<!mask_)token$"
    r"|pass(word|wd|phrase)|(^|[._])(pwd|pass|auth)$|secret|credential|authorization|webhook|connection_string",
    re.IGNORECASE,
)
_URL_PASSWORD = re.compile(r"://[^/\s:@]*:([^/\s]+)@")
# Inside a value, as in `?token=abc`. It only looks ahead, or the rest of a URL would pass for the value of `https:`.
_NAMED_VALUE = re.compile(r"""([\w.-]+)['"]? *[:=] *['"]?(?=([^'",}\]&\s]+))""")
_READS_VARIABLE = re.compile(r"\$\{oc\.env:\s*(\w+)(?:\s*,\s*['\"]?([^'\"}]+))?")


def find_secrets(results: Results) -> set[str]:
    overrides = (line.partition("=")[::2] for row in results.rows for line in row.record.overrides)
    in_configs = ((key, value) for row in results.rows for key, value in (row.config or {}).items())
    pairs = {(key, str(value)) for key, value in (*overrides, *in_configs) if not isinstance(value, bool | None)}
    return {secret for key, text in pairs for secret in _secrets_in(key.lstrip("+"), text.strip("'\""))} - {
        "",
        "null",
        "???",
    }


def hide(secrets: Iterable[str], data: Any, spared: Iterable[str]) -> Any:
    """Each secret gets a label of its own, so that jobs with different ones still differ. `spared` are column names."""
    ordered = sorted(set(secrets) - set(spared), key=lambda secret: (-len(secret), secret))
    labels = {secret: f"(hidden {number})" for number, secret in enumerate(ordered, 1)}
    pattern = re.compile("|".join(rf"(?<![^\W_]){re.escape(secret)}(?![^\W_])" for secret in ordered))

    def without(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: without(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return list(map(without, value))
        return pattern.sub(lambda found: labels[found[0]], value) if isinstance(value, str) else value

    return without(data) if ordered else data


def is_secret_name(key: str) -> bool:
    return bool(_SECRET_NAME.search(key))


def _secrets_in(key: str, text: str) -> Iterator[str]:
    yield from _URL_PASSWORD.findall(text)
    yield from (value for name, value in _NAMED_VALUE.findall(text) if is_secret_name(name))
    if is_secret_name(key) and "${" not in text:
        yield text
    for name, default in _READS_VARIABLE.findall(text):  # a failure report may have printed what it gave
        if is_secret_name(key) or is_secret_name(name):
            yield from (default, os.environ.get(name, ""))
