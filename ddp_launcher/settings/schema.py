"""The launcher's settings: each is declared here once, with its parser and default. docs/settings.md explains them.

An explicit value wins, then `PET_<NAME>`, then the default. `configs.py` derives Hydra's config classes from these.
"""

import difflib
from collections.abc import Iterable, Mapping
from dataclasses import MISSING, dataclass, field, fields
from typing import Any, TypeVar

from ddp_launcher.errors import LauncherError
from ddp_launcher.settings import parsers as p


def setting(
    parser: p.Parser, default: Any = None, *, pet: bool = False, in_config: Any = MISSING, before: str | None = None
) -> Any:
    """Declare a field of a settings class. `default` is written as a user would write it.

    With `pet`, torchrun's variable `PET_<NAME>` can give the value. Hydra's config then holds None in place of the
    default, so that an explicit value can be told from it. `in_config` puts any other value there, and `before`
    names the setting that this one stands above in `--cfg hydra`.
    """
    if in_config is MISSING:
        in_config = None if pet else default
    metadata = {"parser": parser, "pet": pet, "in_config": in_config, "before": before}
    return field(default=None if default is None else parser.parse(default), metadata=metadata)


@dataclass(frozen=True)
class JobSettings:
    """Read from each job's own config."""

    nproc_per_node: int | str | None = setting(p.RANK_COUNT, pet=True, before="n_jobs")
    init_process_group: bool = setting(p.FLAG, False, before="run_in_ranks")
    backend: str = setting(p.BACKEND, "auto", before="run_in_ranks")
    devices_per_rank: int = setting(p.whole(0), 1, before="jobs_per_device")
    max_restarts: int = setting(p.whole(0), 0, pet=True, before="grace_s")
    timeout_s: float | None = setting(p.seconds(zero=False), before="grace_s")
    stall_s: float | None = setting(p.seconds(zero=False), 300, before="grace_s")
    on_stall: str = setting(p.word("notice", "fail"), "notice", before="grace_s")
    collect_metrics: bool = setting(p.FLAG, True, before="progress")
    nodes_per_job: int | None = setting(p.COUNT_OR_ALL, "all", before="node_rank")


@dataclass(frozen=True)
class SweepSettings:
    """Read once, from the sweep's own config."""

    n_jobs: int | None = setting(p.JOB_COUNT, "auto")
    max_jobs: int = setting(p.whole(1), 100_000)
    master_port: int | None = setting(p.PORT, pet=True)
    run_in_ranks: str = setting(p.word("task", "script"), "task")
    start_method: str = setting(p.word("warm", "spawn"), "warm")
    preload: tuple[str, ...] = setting(p.MODULES, "auto")
    devices: tuple[str, ...] | None = setting(p.either(p.unset("auto"), p.DEVICES), "auto")
    jobs_per_device: int = setting(p.whole(1), 1)
    lock_devices: bool = setting(p.FLAG, True)
    stagger_s: float = setting(p.seconds(zero=True), 0)
    on_failure: str = setting(p.word("continue", "stop", "ignore"), "continue")
    failure_value: Any = setting(p.ANYTHING)
    grace_s: float = setting(p.seconds(zero=True), 30)
    resume: bool = setting(p.FLAG, False)
    ignore_keys: tuple[str, ...] | None = setting(p.KEYS)
    shared_files: tuple[str, ...] | None = setting(p.GLOBS)
    dry_run: bool = setting(p.FLAG, False)
    detach: bool = setting(p.FLAG, False)
    mean_over: tuple[str, ...] | None = setting(p.KEYS)
    progress: str = setting(p.word("auto", "plain"), "auto")
    console_ranks: p.ShownRanks | None = setting(p.either(p.unset("all"), p.RANKS), "all")
    nnodes: tuple[int, int] | None = setting(p.NODE_RANGE, pet=True)
    node_rank: int | None = setting(p.whole(0), pet=True)
    master_addr: str | None = setting(p.HOST, pet=True)
    local_addr: str | None = setting(p.HOST, pet=True)
    standalone: bool = setting(p.FLAG, False, pet=True)
    rdzv_backend: str = setting(p.word("static", "c10d", "etcd", "etcd-v2"), "static", pet=True)
    rdzv_endpoint: tuple[str, int | None] | None = setting(p.ENDPOINT, pet=True)
    rdzv_id: str | None = setting(p.TEXT, pet=True)
    rdzv_conf: dict[str, Any] | None = setting(p.RDZV_CONF, pet=True)


_FIELDS = {f.name: f for kind in (JobSettings, SweepSettings) for f in fields(kind)}
_PET = {name: f"PET_{name.upper()}" for name, f in _FIELDS.items() if f.metadata["pet"]}

Settings = TypeVar("Settings")


@dataclass(frozen=True)
class Given:
    """A value that the user gave, under the name that they typed."""

    name: str
    value: Any

    def __str__(self) -> str:
        return f"{self.name}={self.value}"


def given(name: str, explicit: Mapping[str, Any], environ: Mapping[str, str]) -> Given | None:
    if explicit.get(name) is not None:
        return Given(f"hydra.launcher.{name}", explicit[name])
    if name in _PET and (text := environ.get(_PET[name], "").strip()):
        return Given(_PET[name], text)
    return None


def read_settings(kind: type[Settings], explicit: Mapping[str, Any], environ: Mapping[str, str]) -> Settings:
    values = {}
    for each in fields(kind):  # type: ignore[arg-type]
        if source := given(each.name, explicit, environ):
            values[each.name] = each.metadata["parser"].check(source.name, source.value)
    return kind(**values)


def refuse_unknown(names: Iterable[str], own_kind: type | None) -> None:
    """`own_kind` is the class of the settings that `ddp_slurm` or `ddp_ray` adds."""
    refuse_others("hydra.launcher", names, [*_FIELDS, *(f.name for f in (fields(own_kind) if own_kind else ()))])


def refuse_others(section: str, names: Iterable[str], known: list[str]) -> None:
    for name in names:
        if name not in known and not name.startswith("_"):
            closest = difflib.get_close_matches(name, known, n=1, cutoff=0)[0]
            raise LauncherError(f"{section}.{name} is not a setting. The closest is {closest}.")


def parser_of(name: str) -> p.Parser:
    parser: p.Parser = _FIELDS[name].metadata["parser"]
    return parser


def without_effect(settings: SweepSettings) -> list[str]:
    """Warnings for settings that have no effect because of another setting."""
    cases = [
        (settings.failure_value is not None and settings.on_failure != "ignore", "failure_value", "on_failure=ignore"),
        (settings.preload != ("auto",) and settings.start_method != "warm", "preload", "start_method=warm"),
    ]
    return [
        f"hydra.launcher.{name} has no effect without hydra.launcher.{need}." for is_so, name, need in cases if is_so
    ]


def cluster_sources(explicit: Mapping[str, Any], environ: Mapping[str, str]) -> dict[str, Given]:
    """Where each of torchrun's options came from, for those that were given."""
    return {name: source for name in _PET if (source := given(name, explicit, environ))}


def unsupported(settings: SweepSettings, environ: Mapping[str, str]) -> list[str]:
    """Options of torchrun's that were given, and mean nothing here."""
    known = set(_PET.values())
    pet = sorted(name for name, text in environ.items() if name.startswith("PET_") and name not in known and text)
    return pet + [f"{name} in rdzv_conf" for name in settings.rdzv_conf or () if name not in p.RDZV_NAMES]
