"""The configs that Hydra has saved in the jobs' folders, as flat dicts."""

import functools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import yaml

from ddp_launcher.store.record import JobRecord

Config = dict[str, Any]  # by dotted key; `${...}` stays text

_TOP_LEVEL_KEY = re.compile(r"^(?=[^\s:-])", re.MULTILINE)


def read_configs(records: Sequence[JobRecord], sweep_dir: Path, output_subdir: str | None) -> list[Config | None]:
    """None for a job that has saved none, or whose folder a later job with another config has written into."""
    started = sorted((record for record in records if record.attempts), key=lambda record: record.started_at or 0)
    last_in = {record.folder: record.fingerprint for record in started}
    parse = functools.cache(parse_flat)

    def read(record: JobRecord) -> Config | None:
        if output_subdir is None or not record.attempts or last_in[record.folder] != record.fingerprint:
            return None
        try:
            text = Path(sweep_dir, record.folder, output_subdir, "config.yaml").read_text(encoding="utf-8")
            try:
                # Most sections are the same in all jobs, and parsing them once for each job would take seconds.
                return {key: value for section in _TOP_LEVEL_KEY.split(text) for key, value in parse(section).items()}
            except yaml.YAMLError:  # a section refers to an anchor in another section
                return parse(text)
        except (OSError, ValueError, RecursionError, yaml.YAMLError):
            return None

    return list(map(read, records))


def differing_keys(configs: Sequence[Config]) -> list[str]:
    """The keys that have another value, or none, in some of the configs."""
    differing: set[str] = set()
    for config in configs[1:]:
        first = configs[0]
        differing |= config.keys() ^ first.keys()
        # The values of a section that was parsed once are the same objects.
        changed = (key for key, value in config.items() if value is not first.get(key, value) and key not in differing)
        differing |= {key for key in changed if comparable(config[key]) != comparable(first[key])}
    return [key for key in dict.fromkeys(key for config in configs for key in config) if key in differing]


def comparable(value: Any) -> Any:
    """A hashable form in which 1 equals 1.0 but neither True nor "1", and NaN equals NaN."""
    if isinstance(value, dict):
        return frozenset((key, comparable(item)) for key, item in value.items())
    if isinstance(value, list | tuple):
        return "list", *map(comparable, value)
    return ("word", str(value)) if isinstance(value, bool) or value != value else value


class _Loader(getattr(yaml, "CSafeLoader", yaml.SafeLoader)):  # type: ignore[misc]
    """Gives only plain data. OmegaConf saves a Path as a Python object, and bytes as `!!binary`."""


def _as_text(loader: Any, node: Any) -> str:
    if isinstance(node, yaml.SequenceNode):
        return str(Path(*map(str, loader.construct_sequence(node))))
    return str(loader.construct_scalar(node))


for _tag in (None, "tag:yaml.org,2002:binary", "tag:yaml.org,2002:timestamp"):
    _Loader.add_constructor(_tag, _as_text)


def parse_flat(text: str) -> Config:
    parsed = yaml.load(text, _Loader)
    return dict(_flatten(parsed, "")) if isinstance(parsed, dict) else {}


def _flatten(section: dict[Any, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for key, value in section.items():
        if isinstance(value, dict) and value:
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
